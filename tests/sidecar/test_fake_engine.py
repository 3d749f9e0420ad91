import pytest

from tests.fakes import model
from tests.sidecar.contract import Contract, SwapContract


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


class TestFakeSwaps(SwapContract):
    @pytest.fixture
    async def server(self, rig):
        engine = await rig.engine(max_length=2048, full=True)
        engine.token_seconds = lambda prompt: 0.002
        return engine

    @pytest.fixture
    def folders(self, tmp_path):
        for version in range(2):
            (tmp_path / str(version)).mkdir()
            for kind, tensor in model.tensors([[]] * version).items():
                (tmp_path / f"{version}/{kind}.safetensors").write_bytes(model.shard(kind, tensor))
        return [tmp_path / "0", tmp_path / "1"]
