"""A pretrained vision Transformer that we did not write, with a smooth regression head."""

import pytest
import torch
from taylor_oracle import assert_terms, oracle
from torch import nn

import spatialvar_cuda as sv

pytestmark = pytest.mark.filterwarnings("error:spatialvar_cuda is using its exact but slow path")


class Regressor(nn.Module):
    """Adds a colour shift to the image, so that a few inputs pass through the whole backbone."""

    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.features = backbone, nn.Identity()
        self.head = nn.Sequential(nn.Linear(384, 32), nn.GELU(), nn.Linear(32, 2))

    def forward(self, shift, image):
        tokens = self.backbone(image + shift[:, :, None, None]).last_hidden_state
        return self.head(self.features(tokens[:, 0]))


@pytest.fixture(scope="module")
def model():
    transformers = pytest.importorskip("transformers", reason="needs the pretrained extra")
    try:
        backbone = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    except OSError as error:
        pytest.skip(f"cannot download DINOv2: {error}")
    torch.manual_seed(0)
    return Regressor(backbone).requires_grad_(False)


def test_a_head_on_dinov2_through_at(model):
    shift, image = torch.zeros(2, 3), torch.randn(2, 3, 56, 56)
    got = sv.curvature(model, shift, image, at="features")
    assert_terms(got, oracle(model.head, model.backbone(image).last_hidden_state[:, 0]), 1e-4)


def test_derivatives_through_all_of_dinov2(model):
    shift, image = torch.randn(2, 3).double(), torch.randn(2, 3, 28, 28).double()
    want = oracle(model, shift[:1], image[:1])
    for strategy in ("jets", "sweep"):
        got = sv.curvature(model.double(), shift, image, strategy=strategy)
        assert_terms([term[:1] for term in got], want)
    model.float()
