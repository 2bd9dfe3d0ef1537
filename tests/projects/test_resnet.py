"""The ResNet and its tensors, against PyTorch."""

import jax
import numpy as np

from diffuse import nn
from diffuse.projects.detcon import resnet


def shapes(network, side):
    return jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, side, side, 3)))


def test_resnet_50_has_torchvisions_tensors():
    variables = jax.tree.map(lambda a: np.empty(a.shape, np.int8), shapes(nn.ResNet(), 32))
    tensors = resnet.for_torchvision(variables)
    # torchvision's has 320 tensors and 25,557,032 parameters, with its classifier.
    assert len(tensors) == 320 - 2
    assert sum(a.size for a in jax.tree.leaves(variables["params"])) == 25_557_032 - 2049 * 1000
    assert tensors["conv1.weight"].shape == (64, 3, 7, 7)
    assert tensors["layer2.0.downsample.0.weight"].shape == (512, 256, 1, 1)
    assert tensors["layer4.2.bn3.running_var"].shape == (2048,)


def test_the_exported_tensors_give_the_same_features_in_pytorch(torch):
    network, rng = nn.ResNet(blocks=(1, 2), width=2), np.random.default_rng(0)
    variables = jax.tree.map(
        lambda a: np.float32(
            rng.uniform(0.5, 1, a.shape) if a.ndim == 1 else rng.normal(size=a.shape)
        ),
        shapes(network, 20),
    )
    images = rng.normal(size=(2, 20, 20, 3)).astype(np.float32)
    tensors = {k: torch.tensor(v) for k, v in resnet.for_torchvision(variables).items()}
    functional = torch.nn.functional

    def unit(x, conv, norm, stride=1):
        kernel = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *(tensors[f"{norm}.{name}"] for name in names))

    x = unit(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", 2).relu()
    x = functional.max_pool2d(x, 3, 2, 1)
    for block, stride in (("layer1.0", 1), ("layer2.0", 2), ("layer2.1", 1)):
        y = unit(x, f"{block}.conv1", f"{block}.bn1").relu()
        y = unit(y, f"{block}.conv2", f"{block}.bn2", stride).relu()
        if block.endswith("0"):
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + unit(y, f"{block}.conv3", f"{block}.bn3")).relu()
    expected = x.permute(0, 2, 3, 1).numpy()
    assert expected.std() > 1
    found = jax.jit(network.apply)(variables, images)
    np.testing.assert_allclose(found, expected, atol=1e-5 * expected.max())
