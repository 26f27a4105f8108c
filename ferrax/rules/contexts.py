"""Settings that change how ops are traced. Each is part of the key of `jit`'s cache."""

import jax

# Set within the forward and backward pass of a rule, where ops are `custom_jvp`s.
inside_a_rule = jax.make_user_context(default_value=False)

# While this is set, each op stays one named `jit` call in a trace, as the graph compiler needs.
as_calls = jax.make_user_context(default_value=False)

# Set for the ops that a rewrite puts in. The user wrote JAX there, and did not agree to the
# conventions of Ferrax's ops that can hide a NaN: that a zero cotangent masks an infinite slope,
# that a softmax of infinite entries is defined, and that a norm has the slope 0 at the origin.
in_rewritten_code = jax.make_user_context(default_value=False)

# The `checkpoint_name` of small values that take a whole pass to find, such as a norm's statistics.
ALWAYS_SAVED = "ferrax.statistics"

# A test of the jaxpr of an op's value. An op that meets it is traced as its plain JAX body.
needs_the_body = jax.make_user_context(default_value=None)
