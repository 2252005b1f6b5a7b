"""The adapter for JAX, Flax and Optax."""
