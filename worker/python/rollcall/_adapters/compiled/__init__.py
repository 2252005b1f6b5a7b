"""What the adapters for JAX, TensorFlow and Keras share.

In these frameworks a step is one compiled function, so there is no backward pass or optimizer to
hook. All that Rollcall sees are the arrays between two steps, which it reads through NumPy.
"""
