"""Scientific programs in float64, in plain JAX. They know nothing of this library."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.stats import norm

POINTS = 10**6
_STEPS, _STEP_SECONDS = 10, 0.01


def _call_price(spot: Array, strike: Array, years: Array, rate: Array, volatility: Array) -> Array:
    spread = volatility * jnp.sqrt(years)
    d1 = (jnp.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
    return spot * norm.cdf(d1) - strike * jnp.exp(-rate * years) * norm.cdf(d1 - spread)


def black_scholes(*options: Array) -> dict[str, Array]:
    """The prices of European calls, with their Greeks by automatic differentiation."""
    first_order = jax.value_and_grad(_call_price, argnums=(0, 2, 3, 4))
    price, (delta, theta, rho, vega) = jax.vmap(first_order)(*options)
    gamma = jax.vmap(jax.grad(jax.grad(_call_price)))(*options)
    return dict(price=price, delta=delta, gamma=gamma, theta=-theta, rho=rho, vega=vega)


def pendulum(angle: Array, speed: Array, phase: Array) -> tuple[Array, Array]:
    """Damped, driven pendulums after a few steps of the classical Runge-Kutta method."""

    def slope(time: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        angle, speed = state
        return speed, 1.2 * jnp.cos(2 / 3 * time + phase) - 9.81 * jnp.sin(angle) - 0.5 * speed

    def moved(state: Any, direction: Any, seconds: float) -> Any:
        return jax.tree.map(lambda y, k: y + seconds * k, state, direction)

    def step(state: Any, time: Array) -> tuple[Any, None]:
        h = _STEP_SECONDS
        k1 = slope(time, state)
        k2 = slope(time + h / 2, moved(state, k1, h / 2))
        k3 = slope(time + h / 2, moved(state, k2, h / 2))
        k4 = slope(time + h, moved(state, k3, h))
        total = jax.tree.map(lambda a, b, c, d: a + 2 * b + 2 * c + d, k1, k2, k3, k4)
        return moved(state, total, h / 6), None

    return lax.scan(step, (angle, speed), _STEP_SECONDS * jnp.arange(_STEPS))[0]


# Each program, and the range of each of its operands.
PROGRAMS: dict[str, tuple[Callable[..., Any], tuple[tuple[float, float], ...]]] = {
    "black_scholes": (black_scholes, ((50, 150), (50, 150), (0.1, 3), (0, 0.08), (0.1, 0.6))),
    "pendulum": (pendulum, ((-np.pi, np.pi), (-2, 2), (0, 2 * np.pi))),
}


def operands(name: str, points: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.uniform(low, high, points) for low, high in PROGRAMS[name][1]]
