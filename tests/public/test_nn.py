"""gf.nn against PyTorch's stored numbers, and at the extremes where PyTorch is no guide."""

import math

import numpy as np
import pytest
from helpers import close, python
from pytorch_reference.cases import LAYERS, STORED, flat, values

import gradfuse as gf
from gradfuse import nn

pytestmark = pytest.mark.filterwarnings("error")
INF = np.inf


def tanh_gelu(x):
    return nn.gelu(x, "tanh")


def pulled_back(fn, x, cotangent):
    """The result and its gradient, the same in plain NumPy, on the tape and compiled."""

    def loss(x):
        result = fn(x)
        return np.sum(np.where(np.isfinite(result), result, 0) * cotangent), result

    plain = fn(x)
    (_, taped), expected = gf.eager.value_and_grad(loss, has_aux=True)(x)
    (_, compiled), gradient = gf.value_and_grad(loss, has_aux=True)(x)
    assert plain.dtype == compiled.dtype == gradient.dtype == x.dtype
    assert np.isfinite(gradient).all()
    for a, b in (taped, plain), (compiled, plain), (gradient, expected):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6 * np.abs(b[np.isfinite(b)]).max(), equal_nan=False)
    return compiled, gradient


def flat_batch_norm(x, weight, bias, **options):
    return np.concatenate([part.ravel() for part in nn.batch_norm(x, weight=weight, bias=bias, **options)])


ADAPTED = {
    "batch_norm": flat_batch_norm,
    "dropout": lambda x, p: nn.dropout(x, p, rng=np.random.default_rng(0)),
    "embedding": lambda weight, indices, **options: nn.embedding(indices, weight, **options),
}


@pytest.mark.parametrize("name", LAYERS)
def test_agrees_with_pytorch(name):
    function, arrays, options = LAYERS[name]
    with np.load(STORED) as stored:
        expected = stored[name]

    def layer(inputs):
        dtype = inputs[0].dtype
        floats = {
            key: value.astype(dtype)
            for key, value in options.items()
            if np.asarray(value).dtype == float and np.ndim(value)
        }
        return (ADAPTED.get(function) or getattr(nn, function))(*inputs, **options | floats)

    def loss(inputs):
        result = layer(inputs)
        return np.sin(result + values(*result.shape, seed=7).astype(result.dtype)).sum(), result

    def along(inputs):
        first, result = gf.grad(loss, has_aux=True)(inputs)
        return sum((g * values(*g.shape, seed=8)).sum() for g in first), (result, *first)

    for transform in gf.eager.value_and_grad, gf.value_and_grad:
        (_, lower), second = transform(along, has_aux=True)(arrays)
        close(flat(*lower, *second), expected)
    plain = layer(arrays)
    assert plain.shape == lower[0].shape
    close(flat(plain), expected[: plain.size])

    singles = [array.astype(np.float32) for array in arrays]
    (_, result), first = gf.value_and_grad(loss, has_aux=True)(singles)
    found = flat(result, *first)
    assert found.dtype == layer(singles).dtype == np.float32
    np.testing.assert_allclose(found, expected[: found.size], rtol=1e-4, atol=1e-5)


def test_named_sizes():
    def loss(params, images, labels):
        kernels, weight = params
        maps = nn.max_pool2d(nn.relu(nn.conv2d(images, kernels, padding=1, stride=(1, 2))), 2, padding=1)
        maps = nn.avg_pool2d(nn.gelu(maps), 2, stride=1, ceil_mode=True)
        tokens = nn.layer_norm(maps.reshape(len(maps), -1))
        logits = nn.linear(nn.attention(tokens, tokens, nn.sigmoid(tokens), causal=True), weight)
        return nn.cross_entropy(logits, labels, label_smoothing=0.1) + nn.mse(nn.softmax(logits), 0.2)

    params = values(2, 1, 3, 3), values(3, 8)
    f = gf.compile(loss, params, gf.spec(("n", 1, 4, 7)), gf.spec("n", "uint8"))
    for n in 1, 4:
        batch = values(n, 1, 4, 7, seed=n), np.arange(n, dtype=np.uint8) % 3
        value, gradient = f.value_and_grad(params, *batch)
        close(value, loss(params, *batch))
        close(flat(*gradient), flat(*gf.eager.value_and_grad(loss)(params, *batch)[1]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_gelu_is_accurate_in_its_tail(dtype):
    x = np.linspace(-12 if dtype is np.float32 else -36, 9, 2001).astype(dtype)
    expected = np.array([v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()])
    bound = np.finfo(dtype).eps * (8 + 2 * np.minimum(x, 0) ** 2)  # rounding x alone costs x**2
    assert np.all(abs(nn.gelu(x) - expected) <= bound * abs(expected))


def test_gelu_needs_no_scipy(tmp_path):
    code = "from gradfuse import grad, nn; print(nn.gelu(1.0), grad(nn.gelu)(1.0))"
    cdf, pdf = (1 + math.erf(0.5**0.5)) / 2, math.exp(-0.5) / math.sqrt(2 * math.pi)
    close(list(map(float, python(code, tmp_path, blocked=["scipy"]).split())), [cdf, cdf + pdf])


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (nn.sigmoid, [1 / 4, 0, -1 / 8, 0]),
        (nn.gelu, np.array([(math.pi / 2) ** 0.5, 2, 0, -4]) / math.sqrt(2 * math.pi)),
    ],
)
def test_higher_derivatives_at_zero(fn, expected):
    for derivative in expected:
        fn = gf.grad(fn)
        close(fn(0.0), derivative)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fn", [nn.relu, nn.sigmoid, nn.gelu, tanh_gelu])
def test_activations_far_out(fn, dtype):
    top = np.finfo(dtype).max
    x = np.array([-INF, -top, -1000, 1000, top], dtype)
    result, gradient = pulled_back(fn, x, dtype(0.5))
    np.testing.assert_array_equal(result, x > 0 if fn is nn.sigmoid else np.maximum(x, 0))
    np.testing.assert_array_equal(gradient, 0.5 * (x > 0) * (fn is not nn.sigmoid))
    assert np.isnan(fn(dtype(np.nan)))


def test_relu_discards_what_it_cuts_off():
    close(gf.grad(lambda x: nn.relu(np.log(x)).sum())(np.array([0.0, 1.0, 2.0])), [0, 0, 0.5])


def test_softmax_of_masked_and_huge_logits():
    x = np.float32([[-INF, 1, 1], [-INF, -INF, -INF], [3e38, -3e38, 3e38]])
    cotangent = np.float32([1, 2, 4])
    result, gradient = pulled_back(nn.softmax, x, cotangent)
    close(result, [[0, 0.5, 0.5], [0, 0, 0], [0.5, 0, 0.5]])
    close(gradient, [[0, -0.5, 0.5], [0, 0, 0], [-0.75, 0, 0.75]])
    logs, gradient = pulled_back(nn.log_softmax, x, cotangent)
    close(np.exp(logs), result, rtol=1e-6)
    close(gradient, [[0, -1, 1], [0, 0, 0], [-1.5, 0, 1.5]])


@pytest.mark.parametrize("target", [np.array([1, 0]), np.float32([[0, 1, 0], [1, 0, 0]])])
def test_cross_entropy_of_masked_and_huge_logits(target):
    x = np.float32([[-INF, 1e30, 1e30], [-1e30, 1e30, -INF]])
    result, gradient = pulled_back(lambda x: nn.cross_entropy(x, target, reduction="none"), x, np.float32(1))
    close(result, [math.log(2), 2e30], rtol=1e-6)
    close(gradient, [[0, -0.5, 0.5], [-1, 1, 0]])


def test_ignored_rows_may_hold_anything():
    x = np.array([[np.nan, INF], [0.0, 0.0]])
    loss = gf.value_and_grad(lambda x, labels: nn.cross_entropy(x, labels, ignore_index=-1))
    close(flat(*loss(x, np.array([-1, 0]))), [math.log(2), 0, 0, -0.5, 0.5])
    close(flat(*loss(x, np.array([-1, -1]))), np.zeros(5))


def test_layer_norm_of_huge_and_constant_rows():
    row, cotangent = np.float32([1, -2, 4, 0.5]), np.float32([1, 0, 3, -1])
    expected, slope = pulled_back(lambda x: nn.layer_norm(x, eps=0), row, cotangent)
    result, gradient = pulled_back(nn.layer_norm, np.stack([1e30 * row, np.full_like(row, 2.0**100)]), cotangent)
    close(result, [expected, 0 * row], rtol=1e-5)
    close(gradient * [[1e30], [1e-5**0.5]], [slope, cotangent - cotangent.mean()], rtol=1e-4)


def test_causal_attention_ignores_later_keys():
    q, k, v = values(2, 3), values(3, 3, seed=1), values(3, 2, seed=2)
    loss = gf.value_and_grad(lambda q, k, v: nn.attention(q, k, v, causal=True).sum())
    spoiled = np.concatenate([k[:2], np.full((1, 3), np.nan)])
    close(flat(*loss(q, spoiled, v)), flat(*loss(q, k[:2], v[:2])))


@pytest.mark.parametrize("label", [-1, -3, 3])
def test_a_label_out_of_range_is_an_error(label):
    logits, labels = values(2, 3), np.array([0, label])
    with pytest.raises(IndexError, match=f"label {label} is not among the 3 classes"):
        nn.cross_entropy(logits, labels)
    f = gf.compile(nn.cross_entropy, logits, gf.spec(2, int))
    for run in f, f.grad, gf.eager.value_and_grad(nn.cross_entropy):
        with pytest.raises(IndexError):
            run(logits, labels)


def test_cross_entropy_builds_no_one_hot_array():
    logits = gf.spec((8, 30), "float32")
    f = gf.compile(nn.cross_entropy, logits, gf.spec(8, int))
    large = [node.op.name for node in f.graph.nodes if node.type.elements == 8 * 30 and node.inputs]
    assert sorted(large) == ["exp", "multiply", "scatter", "subtract"]


def test_integers_and_lists_keep_float32():
    x = np.float32([[1, 2]])
    assert nn.mse(x, [[0, 1]]).dtype == nn.mse(x, 0.5).dtype == nn.linear([[1, 2]], x).dtype == np.float32
    assert gf.compile(lambda x: nn.softmax([x[0, 0], x[0, 1]]), x)(x).dtype == np.float32


def test_constant_logits_with_traced_labels():
    logits, labels = values(2, 3), np.array([0, 2])
    f = gf.compile(lambda labels: nn.cross_entropy(logits, labels), labels, argnums=None)
    close(f(labels[::-1]), -nn.log_softmax(logits)[[0, 1], [2, 0]].mean())


X, IMAGES = values(2, 3), values(1, 2, 4, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.linear(X, values(3, 4)), r"\(out, in\)"),
        (lambda: nn.linear(X, values(4, 3), values(3)), "bias of shape"),
        (lambda: nn.gelu(X, True), "'none', 'tanh'"),
        (lambda: nn.relu(X * 1j), "real numbers"),
        (lambda: nn.layer_norm(X, values(2)), "weight of shape"),
        (lambda: nn.layer_norm(X, eps=-1), "eps must be in"),
        (lambda: nn.attention(X, X.T, X), "do not fit together"),
        (lambda: nn.attention(X, X, X, mask=np.eye(2, dtype=int)), "could mean two things"),
        (lambda: nn.attention(X, X, X, np.eye(2, dtype=bool)), "mask="),
        (lambda: nn.mse(values(3, 1), values(3)), "every pair"),
        (lambda: nn.mse(X, X, "avg"), "reduction cannot be"),
        (lambda: nn.cross_entropy(X, np.array([0.0, 1.0])), "integer labels of shape"),
        (lambda: nn.cross_entropy(values(2, 3, 4), np.zeros((2, 3), int)), "axis=-1"),
        (lambda: nn.conv2d(X, IMAGES), "channels, height, width"),
        (lambda: nn.conv2d(IMAGES, values(3, 1, 2, 2), groups=2), "groups divides out"),
        (lambda: nn.conv2d(IMAGES, values(1, 2, 3, 3), dilation=2), "does not fit in an image"),
        (lambda: nn.conv2d(IMAGES, IMAGES, stride=2, padding="same"), "stride of 1"),
        (lambda: nn.max_pool2d(IMAGES, 2, stride=0), "stride takes whole numbers"),
        (lambda: nn.avg_pool2d(IMAGES, 2, padding=2), "more than half"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gf.GradfuseError, match=message):
        call()


def test_dropout_at_its_ends():
    x = values(3, 4)
    close(nn.dropout(x, 0.9, training=False), x)
    close(nn.dropout(x, 0.0), x)
    close(gf.grad(lambda x: nn.dropout(x, 1.0).sum())(x), 0 * x)
    with pytest.raises(gf.GradfuseError, match="p must be"):
        nn.dropout(x, 1.5)


def test_bad_indices_and_statistics():
    for indices in [-1], [4]:
        with pytest.raises(IndexError):
            nn.embedding(indices, values(4, 2))
        with pytest.raises(IndexError):
            gf.grad(lambda w, i: nn.embedding(i, w).sum())(values(4, 2), np.array(indices))
    with pytest.raises(gf.GradfuseError, match="no variance"):
        nn.batch_norm(values(1, 3), None, None, training=True)
    with pytest.raises(gf.GradfuseError, match="needs running statistics"):
        nn.batch_norm(values(2, 3), None, None)
