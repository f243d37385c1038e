"""The operations that a call takes in. Each pattern changes one `Unit`, and no graph."""
