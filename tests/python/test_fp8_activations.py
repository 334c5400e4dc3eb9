"""`activations="fp8"` for MXFP4 weights."""

import os
import pickle
import subprocess
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import moefuse
from small_layer import ROUTING, WIDTH, E, H, needs_gpu, on_hopper
from test_published_formats import E2M1, publish
from test_trained_model import MODEL


def as_mxfp4(weights):
    """Codes and scales by the OCP's rule, and the values that they stand for."""
    groups = weights.double().unflatten(-1, (-1, 32))
    exponents = groups.abs().amax(-1, keepdim=True).log2().floor().clamp(min=-125) - 2
    magnitudes = E2M1[:8].to(groups)
    codes = torch.bucketize(groups.abs() / 2**exponents, (magnitudes[:-1] + magnitudes[1:]) / 2)
    codes += 8 * (groups < 0)
    values = (E2M1.to(groups)[codes] * 2**exponents).flatten(-2)
    codes = codes.flatten(-2).byte()
    return codes[..., ::2] | codes[..., 1::2] << 4, (exponents[..., 0] + 127).byte(), values


def experts_of(gate_up, down, **options):
    scales = {"gate_up_scale": gate_up[1], "down_scale": down[1]}
    return moefuse.Experts(gate_up[0], down[0], **scales, **{"format": "mxfp4", **options})


def random_weights(device="cpu"):
    torch.manual_seed(0)
    shapes = (E, 2 * WIDTH, H), (E, H, WIDTH)
    return [as_mxfp4(torch.randn(shape).to(device) / 16) for shape in shapes]


def in_fp8(rows):
    groups = rows.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).double() * scales).flatten(-2)


def in_float64(gate_up, down, x, ids, weights, rounded=torch.Tensor.double):
    y = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(down)):
        gate, up = (rounded(x) @ gate_up[expert].T).chunk(2, -1)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        y += share * (rounded(gate * gate.sigmoid() * up) @ down[expert].T)
    return y


def error_over_that_of_rounding(gate_up, down, *call):
    exact = in_float64(gate_up[2], down[2], *call)
    rounded = in_float64(gate_up[2], down[2], *call, in_fp8)
    y = experts_of(gate_up, down, activations="fp8")(*call)
    return ((y - exact).norm() / (rounded - exact).norm()).item()


def test_the_cpu_keeps_its_wider_activations():
    weights, x = random_weights(), torch.randn(9, H)
    choice = moefuse.route(torch.randn(9, E), ROUTING)
    y = experts_of(*weights, activations="fp8")(x, *choice)
    assert torch.equal(y, experts_of(*weights)(x, *choice))


@needs_gpu
@on_hopper
def test_it_is_a_choice_that_copies_and_modules_keep():
    weights, x = random_weights("cuda"), torch.randn(70, H, device="cuda").bfloat16()
    router = torch.randn(E, H, device="cuda").bfloat16()
    layer = moefuse.Layer(router, ROUTING, experts_of(*weights, activations="fp8"))
    y = layer(x)
    assert not torch.equal(y, moefuse.Layer(router, ROUTING, experts_of(*weights))(x))
    assert torch.equal(y, moefuse.nn.MoE(layer)(x))
    assert torch.equal(y, pickle.loads(pickle.dumps(layer))(x))
    assert 0.9 < error_over_that_of_rounding(*weights, x, *layer.route(x)) < 1.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "int8"}, "expected fp8 or none, got 'int8'"),
        ({"activations": 8}, "expected"),
        ({"activations": "fp8", "precise": True}, "expected none beside precise"),
        ({"activations": "fp8", "format": "int4"}, "fp8 is not implemented for these int4 weights"),
    ],
)
def test_what_it_cannot_mean_is_refused(options, message):
    with pytest.raises(ValueError, match=f"^activations: {message}"):
        experts_of(*random_weights(), **options)


def test_scales_that_are_no_powers_of_two_are_refused():
    weights = [(codes, scales.float()) for codes, scales, _ in random_weights()]
    with pytest.raises(ValueError, match="not implemented for these mxfp4 weights"):
        experts_of(*weights, activations="fp8")


def test_a_checkpoint_takes_it_from_python_and_from_the_command(tmp_path):
    publish(tmp_path, "deepseek-v4")
    plain = moefuse.Layer.from_pretrained(tmp_path, layer=1)
    layer = moefuse.Layer.from_pretrained(tmp_path, layer=1, activations="fp8")
    chosen = [each._arguments["experts"]._arguments["activations"] for each in (plain, layer)]
    assert chosen == [None, "fp8"]
    command = [os.environ.get("MOEFUSE_COMMAND", "moefuse"), "check", tmp_path, "--layer=1"]
    assert subprocess.check_output([*command, "--activations=fp8"]).endswith(b"\npassed\n")

    publish(tmp_path, "mxfp8")
    message = "activations: fp8 is not implemented for these fp8 weights"
    with pytest.raises(ValueError, match=message):
        moefuse.Layer.from_pretrained(tmp_path, layer=1, activations="fp8")
    assert (
        message
        in subprocess.run([*command, "--activations=fp8"], capture_output=True, text=True).stderr
    )


def trained_layer(index):
    """Its two matrices, and the hidden states, ids and weights that real text gives it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    text = transformers.AutoTokenizer.from_pretrained(MODEL)(
        topics["execmodel"], return_tensors="pt"
    )
    block, inputs = model.model.layers[index].block_sparse_moe, []
    block.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    with torch.no_grad():
        model.model(text.input_ids[:, :256])
    choice = moefuse.Layer.from_pretrained(MODEL, layer=index).route(inputs[0])
    return block.experts.gate_up_proj.data, block.experts.down_proj.data, inputs[0], *choice


@pytest.mark.full
@needs_gpu
@on_hopper
def test_a_trained_layers_outliers_cost_no_more_than_a_scale_for_each_128_values():
    gate_up, down, *call = (tensor.cuda() for tensor in trained_layer(12))
    assert error_over_that_of_rounding(as_mxfp4(gate_up), as_mxfp4(down), *call) < 1.25
