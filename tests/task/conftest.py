import pytest

from rljob.task import task as task_module
from tests.models import byte_tokenizer
from tests.task.helpers import LocalText, make_spec, write


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    """All that a task needs of a model. A token's id is its byte."""
    folder = tmp_path_factory.mktemp("model")
    byte_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "qwen3"}')
    return folder


@pytest.fixture
async def start(tmp_path, tokenizer_folder, monkeypatch):
    """Starts tasks from files and spec fields. To save time, the tokenizer runs in this process."""
    tasks = []

    async def start(files=None, *, archive=None, real_tokenizer=False, spread=None, **fields):
        folder = tmp_path / "job"
        write(folder, {"data.jsonl": '{"prompt": "Hi", "answer": "4"}\n'} | (files or {}))
        with monkeypatch.context() as patch:
            if not real_tokenizer:
                patch.setattr(task_module, "TokenizerPool", LocalText)
            task = await task_module.Task.start(
                make_spec(tokenizer_folder, **fields),
                folder=folder,
                archive=archive,
                commit=None,
                scratch=tmp_path / "scratch",
                spread=spread,
            )
        tasks.append(task)
        return task

    yield start
    for task in tasks:
        await task.close()
