import pytest

from tests.fakes import model
from tests.sidecar.contract import Contract


class TestFakeEngine(Contract):
    @pytest.fixture
    def max_length(self):
        return 2048

    @pytest.fixture
    async def server(self, rig, max_length):
        engine = await rig.engine(max_length=max_length)
        engine.token_seconds = lambda prompt: 0.005
        return engine

    @pytest.fixture
    def weights(self, tmp_path):
        (tmp_path / "adapter_model.safetensors").write_bytes(model.weights(version=1))
        return tmp_path
