import pytest
import torch

from small_layer import make_layer, make_weights, needs_gpu, same, tokens

pytestmark = needs_gpu

# Long enough, at about 50 ms, for work on the wrong stream to run too early.
DELAY_CYCLES = 100_000_000


@pytest.fixture
def layer():
    return make_layer(make_weights(torch.Tensor.cuda))


def capture(layer, x):
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    return graph, y


def test_work_runs_on_the_current_stream(layer):
    source = tokens(5).cuda()
    expected, expected_ids = layer(source), layer.route(source)[0]
    x = torch.zeros_like(source)
    torch.cuda.synchronize()

    with torch.cuda.stream(torch.cuda.Stream()):
        # The first use of a stream may allocate, and so wait for the device.
        layer(x), layer.route(x)
        torch.cuda._sleep(DELAY_CYCLES)
        x.copy_(source)
        y, (ids, _) = layer(x), layer.route(x)
        assert same(y, expected)
        assert same(ids, expected_ids)


def test_two_layers_on_two_streams(layer):
    layers = [layer, make_layer(make_weights(torch.Tensor.cuda))]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    inputs = [tokens(7, seed).cuda() for seed in range(2)]
    expected = [layer(x) for x in inputs]
    torch.cuda.synchronize()

    outputs = []
    for call in range(1000):
        with torch.cuda.stream(streams[call % 2]):
            outputs.append(layers[call % 2](inputs[call % 2]))
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(outputs), torch.stack(expected * 500))


@pytest.mark.parametrize("count", [1, 512])
def test_a_warm_call_allocates_only_its_result_and_scratch(layer, count):
    x = tokens(count).cuda()
    out = layer(x)

    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"]

    before, held = allocations(), torch.cuda.memory_allocated()
    layer(x, out=out)
    assert (allocations(), torch.cuda.memory_allocated()) == (before + 1, held)
    layer(x)
    assert allocations() == before + 3


def test_graph_follows_its_input(layer):
    x = tokens(4).cuda()
    graph, y = capture(layer, x)
    for seed in range(1, 5):
        x.copy_(tokens(4, seed))
        graph.replay()
        assert same(y, layer(x))


def test_graph_survives_a_larger_eager_call(layer):
    x = tokens(4).cuda()
    graph, y = capture(layer, x)
    expected = layer(x)

    layer(tokens(4096).cuda())
    _held = torch.full((1 << 26,), 0xFF, dtype=torch.uint8, device="cuda")
    graph.replay()
    assert same(y, expected)


def test_graph_sees_updated_weights():
    weights, x = make_weights(torch.Tensor.cuda), tokens(4).cuda()
    layer = make_layer(weights)
    graph, y = capture(layer, x)

    for name in ("gate_up", "down"):
        bits = weights[name].view(torch.uint8)
        bits.copy_(bits.flip(0))
    graph.replay()
    assert same(y, make_layer({name: weight.clone() for name, weight in weights.items()})(x))
