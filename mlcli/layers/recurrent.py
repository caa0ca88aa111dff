"""Recurrent layers. Their internal buffers are time-major, so that the rows of each time step are contiguous."""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from mlcli.backends.codegen.tracer import cache_trace
from mlcli.config.fields import PositiveInt
from mlcli.errors import InputError
from mlcli.layers.activations import sigmoid
from mlcli.layers.base import Layer, Parameter, check_sequence_shape
from mlcli.layers.context import Context
from mlcli.layers.initializers import InitializerField, Uniform
from mlcli.utils.shapes import Array, Shape


class Recurrent(Layer):
    """The loop over time steps and backpropagation through time. A subclass implements the cell.

    The multiplication by `weight_ih`, and the gradients of both weights, cover all time steps at once.

    Attributes:
        gate_count: The number of gates. Each has `units` rows in the weights and biases.
        state_count: The number of state vectors. The first is the hidden state h.
        saved_value_count: The number of values per time step that the backward pass needs besides gates and states.
        has_separate_hidden_gradients: True if a gate's hidden projection has another gradient than its input
            projection. False if the cell uses only their sum.
    """

    positional: ClassVar = ("units",)
    mixes_time_steps: ClassVar = True
    carries_state: ClassVar = True  # (state_count, N, units)
    has_recordable_state: ClassVar = True
    gate_count: ClassVar[int]
    state_count: ClassVar[int]
    saved_value_count: ClassVar[int]
    has_separate_hidden_gradients: ClassVar[bool]

    units: PositiveInt = Field(description="The size of the hidden state.")
    sequences: bool = Field(default=True, description="Return h at every time step, not only the final h.")
    reverse: bool = Field(default=False, description="Process the time steps from the last to the first.")
    init: InitializerField | None = Field(
        default=None, description="The initializer of the weights. Defaults to uniform within ±1 / √units."
    )
    bias_init: InitializerField | None = Field(
        default=None, description="The initializer of the biases. Defaults to uniform within ±1 / √units."
    )

    @staticmethod
    def compute_cell(*operands: Array) -> tuple[Array, ...]:
        """Compute one time step, as an elementwise function for `ops.map`.

        Args:
            operands: The input projection of each gate, the hidden projection of each gate, and the states.

        Returns:
            The new states, the gates, and `saved_value_count` more values for `compute_cell_gradient`.
        """
        raise NotImplementedError

    @staticmethod
    def compute_cell_gradient(*operands: Array) -> tuple[Array, ...]:
        """Backpropagate through one time step, as an elementwise function for `ops.map`.

        The carry is the last state vector: c in an LSTM, h in a GRU. `dcarry` is the gradient that reaches it from the
        next time step without passing through a weight.

        Args:
            operands: The gates, the saved values, the carry before and after the step, dh from the layer's output, dh
                through `weight_hh`, and `dcarry`.

        Returns:
            `dcarry` for the previous time step, the gradient of each gate's input projection, and with
            `has_separate_hidden_gradients` that of each gate's hidden projection.
        """
        raise NotImplementedError

    def output_shape(self, x: Shape) -> Shape:
        check_sequence_shape(x)
        batch_size, step_count, _ = x
        return (batch_size, step_count, self.units) if self.sequences else (batch_size, self.units)

    def parameters(self, x: Shape) -> dict[str, Parameter]:
        row_count = self.gate_count * self.units
        default_init = Uniform.from_bound(1 / math.sqrt(self.units))
        weight_init = self.init or default_init
        bias_init = self.bias_init or default_init
        return {
            "weight_ih": Parameter((row_count, x[2]), weight_init, order=(1, 0)),
            "weight_hh": Parameter((row_count, self.units), weight_init, order=(1, 0)),
            "bias_ih": Parameter((row_count,), bias_init),
            "bias_hh": Parameter((row_count,), bias_init),
        }

    def count_multiply_adds(self, x: Shape) -> int:
        batch_size, step_count, channels = x
        return batch_size * step_count * self.gate_count * self.units * (channels + self.units)

    def forward(self, ctx: Context, x: Array) -> Array:
        ops = ctx.ops
        batch_size, step_count, channels = x.shape
        first_step, last_step = (-1, 0) if self.reverse else (0, -1)
        x_rows = ops.reshape(x.swapaxes(0, 1), (-1, channels))  # (T · N, C)
        # The input projections, which each step overwrites with its gates.
        gates = ops.matmul(x_rows, ctx.params["weight_ih"].T, ctx.params["bias_ih"])
        gates = gates.reshape(step_count, batch_size, -1)  # (T, N, gate_count · units)
        weight_hh = ops.pack_matrix(ctx.params["weight_hh"].T)

        states = ops.empty((step_count + 1, self.state_count, batch_size, self.units), order=(1, 0, 2, 3))
        states_before, states_after = self._get_state_views(states)
        self._write_initial_state(ctx, states_before[first_step])
        saved_step_count = step_count if ctx.training else 1
        saved_values = ops.empty((saved_step_count, self.saved_value_count, batch_size, self.units))

        def run_step(gates: Array, state: Array, next_state: Array, saved_values: Array) -> None:
            hidden_projection = ops.matmul(state[0], weight_hh, ctx.params["bias_hh"])
            gate_views = self._split_gates(gates)
            operands = (*gate_views, *self._split_gates(hidden_projection), *state)
            ops.map(self.compute_cell, *operands, out=(*next_state, *gate_views, *saved_values))

        ops.loop(run_step, gates, states_before, states_after, saved_values, reverse=self.reverse)

        ctx.state = states_after[last_step]
        ctx.save(x_rows, gates, states_before, states_after, saved_values)
        hidden_states = states_after[:, 0]  # (T, N, units)
        return hidden_states.swapaxes(0, 1) if self.sequences else hidden_states[last_step]

    def backward(self, ctx: Context, dy: Array) -> Array:
        ops = ctx.ops
        x_rows, gates, states_before, states_after, saved_values = ctx.saved
        batch_size, step_count, channels = ctx.input_shapes[0]
        # The gradients of the input and hidden projections. Each step overwrites its gates with the former.
        dinput = gates
        dhidden = ops.empty(dinput.shape) if self.has_separate_hidden_gradients else dinput
        weight_hh = ops.pack_matrix(ctx.params["weight_hh"])

        # dh through weight_hh, and dcarry. Without `sequences`, dy enters as the initial value of the former.
        dstate = ops.fill(ops.empty((1, 2, batch_size, self.units)), 0)
        if self.sequences:
            dh_output = dy.swapaxes(0, 1)
        else:
            dh_output = ops.fill(ops.empty((1, batch_size, self.units)), 0)
            ops.copy(dy, dstate[0, 0])

        def run_step(
            gates: Array, dhidden: Array, saved_values: Array, state: Array, next_state: Array, dh: Array, dstate: Array
        ) -> None:
            dh_recurrent, dcarry = dstate
            gate_views = self._split_gates(gates)
            dhidden_views = self._split_gates(dhidden) if self.has_separate_hidden_gradients else []
            operands = (*gate_views, *saved_values, state[-1], next_state[-1], dh, dh_recurrent, dcarry)
            ops.map(self.compute_cell_gradient, *operands, out=(dcarry, *gate_views, *dhidden_views))
            ops.matmul(dhidden, weight_hh, out=dh_recurrent)

        sequences = (gates, dhidden, saved_values, states_before, states_after, dh_output, dstate)
        ops.loop(run_step, *sequences, reverse=not self.reverse)

        row_count = step_count * batch_size
        dinput_rows = dinput.reshape(row_count, -1)
        dhidden_rows = dhidden.reshape(row_count, -1)
        h_rows = states_before[:, 0].reshape(row_count, -1)
        ops.matmul(dinput_rows.T, x_rows, out=ctx.grads["weight_ih"])
        ops.matmul(dhidden_rows.T, h_rows, out=ctx.grads["weight_hh"])
        ops.sum(dinput_rows, [0], out=ctx.grads["bias_ih"])
        if self.has_separate_hidden_gradients:
            ops.sum(dhidden_rows, [0], out=ctx.grads["bias_hh"])
        else:
            ops.copy(ctx.grads["bias_ih"], ctx.grads["bias_hh"])
        if not ctx.needs[0]:
            return None
        dx_rows = ops.matmul(dinput_rows, ctx.params["weight_ih"])
        return dx_rows.reshape(step_count, batch_size, channels).swapaxes(0, 1)

    def _get_state_views(self, states: Array) -> tuple[Array, Array]:
        """Return two views of (T + 1, state_count, N, units), whose [t] are the states before and after step t."""
        if self.reverse:
            return states[1:], states[:-1]
        return states[:-1], states[1:]

    def _write_initial_state(self, ctx: Context, out: Array) -> None:
        if ctx.state is None:
            ctx.ops.fill(out, 0)
            return
        if self.reverse:
            raise InputError(
                f"Layer {ctx.path}: reverse=true cannot continue from a state. Pass the entire sequence in one call."
            )
        if np.shape(ctx.state) != out.shape:
            raise InputError(f"Layer {ctx.path}: the state must have the shape {out.shape}, not {np.shape(ctx.state)}.")
        state = ctx.ops.xp.asarray(ctx.state, ctx.ops.dtype)  # a backend array is not copied, so a replay reads it anew
        ctx.ops.copy(state, out)

    def _split_gates(self, projection: Array) -> list[Array]:
        """Split (N, gate_count · units) into one (N, units) view for each gate."""
        return [projection[:, gate * self.units : (gate + 1) * self.units] for gate in range(self.gate_count)]


class LSTM(Recurrent):
    """Long short-term memory, with the gate order and parameter shapes of PyTorch.

    i, f, g, o = σ, σ, tanh, σ of (W_ih x + b_ih + W_hh h + b_hh)

    c' = f · c + i · g, and h' = o · tanh(c')

    Shape: (N, T, C) → (N, T, units), or (N, units) with `sequences: false`. `reverse` gives the backward half of a
    bidirectional layer.
    """

    kind: ClassVar = "lstm"
    gate_count: ClassVar = 4  # i, f, g, o
    state_count: ClassVar = 2  # h, c
    saved_value_count: ClassVar = 0
    has_separate_hidden_gradients: ClassVar = False

    @staticmethod
    @cache_trace
    def compute_cell(*operands: Array) -> tuple[Array, ...]:
        x_i, x_f, x_g, x_o, h_i, h_f, h_g, h_o, _previous_h, previous_c = operands
        i = sigmoid(x_i + h_i)
        f = sigmoid(x_f + h_f)
        g = np.tanh(x_g + h_g)
        o = sigmoid(x_o + h_o)
        c = f * previous_c + i * g
        h = o * np.tanh(c)
        return h, c, i, f, g, o

    @staticmethod
    @cache_trace
    def compute_cell_gradient(*operands: Array) -> tuple[Array, ...]:
        i, f, g, o, previous_c, c, dh_output, dh_recurrent, dcarry = operands
        dh = dh_output + dh_recurrent
        tanh_c = np.tanh(c)
        dc = dcarry + dh * o * (1 - tanh_c * tanh_c)
        # The gradients of the gates' pre-activations.
        di = dc * g * i * (1 - i)
        df = dc * previous_c * f * (1 - f)
        dg = dc * i * (1 - g * g)
        do = dh * tanh_c * o * (1 - o)
        return dc * f, di, df, dg, do


class GRU(Recurrent):
    """Gated recurrent unit, with the gate order and parameter shapes of PyTorch.

    r = σ(W_ir x + b_ir + W_hr h + b_hr), and z = σ(W_iz x + b_iz + W_hz h + b_hz)

    n = tanh(W_in x + b_in + r · (W_hn h + b_hn)), and h' = (1 - z) · n + z · h

    Shape: (N, T, C) → (N, T, units), or (N, units) with `sequences: false`. `reverse` gives the backward half of a
    bidirectional layer.
    """

    kind: ClassVar = "gru"
    gate_count: ClassVar = 3  # r, z, n
    state_count: ClassVar = 1  # h
    saved_value_count: ClassVar = 1  # h_n
    has_separate_hidden_gradients: ClassVar = True  # r multiplies only the hidden projection of n

    @staticmethod
    @cache_trace
    def compute_cell(*operands: Array) -> tuple[Array, ...]:
        x_r, x_z, x_n, h_r, h_z, h_n, previous_h = operands
        r = sigmoid(x_r + h_r)
        z = sigmoid(x_z + h_z)
        n = np.tanh(x_n + r * h_n)
        h = n + z * (previous_h - n)
        return h, r, z, n, h_n

    @staticmethod
    @cache_trace
    def compute_cell_gradient(*operands: Array) -> tuple[Array, ...]:
        r, z, n, h_n, previous_h, _h, dh_output, dh_recurrent, dcarry = operands
        dh = dh_output + dh_recurrent + dcarry
        # The gradients of the gates' pre-activations.
        dn = dh * (1 - z) * (1 - n * n)
        dr = dn * h_n * r * (1 - r)
        dz = dh * (previous_h - n) * z * (1 - z)
        return dh * z, dr, dz, dn, dr, dz, dn * r
