"""Trains several digits ResNets at once under `vmap`, and lets them vote.

Each member has its own weights and statistics. On a GPU, one kernel launch serves a layer of all.

    python examples/ensemble.py
"""

import argparse

import jax
import numpy as np
import train_digits as digits

import jax_cudnn_bn as bn


def main(members: int, epochs: int) -> None:
    train, held_out = digits.load()
    model = bn.fuse(digits.ResNet())
    trainer = digits.Trainer(model, model.apply, epochs)
    states = jax.jit(jax.vmap(trainer.init))(jax.random.split(jax.random.key(0), members))

    # Every member sees the same batch.
    step = jax.jit(jax.vmap(trainer.step, in_axes=(0, None)), donate_argnums=0)
    rng = np.random.default_rng(0)
    for epoch in range(1, epochs + 1):
        states, loss = digits.run_epoch(step, states, train.batches(rng))
        print(f"epoch {epoch}/{epochs}  mean loss {loss:.4f}", flush=True)

    @jax.jit
    @jax.vmap
    def predict(state: digits.State) -> jax.Array:
        variables = {"params": state.params, "batch_stats": state.batch_stats}
        return jax.nn.softmax(trainer.apply(variables, held_out.images, training=False))

    beliefs = np.asarray(predict(states))
    for name, belief in [*enumerate(beliefs), ("vote", beliefs.mean(0))]:
        print(f"{name}: held-out accuracy {np.mean(belief.argmax(-1) == held_out.labels):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train an ensemble under vmap.")
    parser.add_argument("--members", type=digits.positive, default=4)
    parser.add_argument("--epochs", type=digits.positive, default=4)
    main(**vars(parser.parse_args()))
