"""The hooks on torch that run inside a watched job, and record its steps.

That may be another environment, so this package imports only torch and the standard library,
refers to itself by relative names, and keeps to Python 3.9.
"""
