"""What a call computes, as data. Nothing here knows a backend."""
