"""AdamWR in JAX, with clipping and no decay on the bias. Needs the extra `jax`."""

import jax
import jax.numpy as jnp
import optax

import dwindle

params = {"w": jnp.zeros(8), "b": jnp.zeros(())}
optimizer = optax.chain(
    optax.clip_by_global_norm(1.0),
    dwindle.optax.adamwr(0.1, first_cycle=10, mask={"w": True, "b": False}),
)


@jax.jit
def step(params, state, x):
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((x @ p["w"] + p["b"] - x.sum(1)) ** 2))(params)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


state, losses = optimizer.init(params), []
for x in jax.random.normal(jax.random.key(0), (30, 32, 8)):
    params, state, loss = step(params, state, x)
    losses.append(loss)
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
