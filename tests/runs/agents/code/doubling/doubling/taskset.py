import verifiers.v1 as vf

from .tool import DoublingToolset


class DoublingTask(vf.Task[vf.TaskData]):
    @classmethod
    def toolsets(cls, config):
        return [DoublingToolset(vf.ToolsetConfig())]

    @vf.reward
    async def high(self, trace: vf.Trace) -> float:
        return int(trace.last_reply)


class DoublingTaskset(vf.Taskset[DoublingTask]):
    def load(self):
        return [
            DoublingTask(vf.TaskData(prompt=f"Row {index}"), self.config.task) for index in range(4)
        ]
