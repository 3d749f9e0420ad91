import verifiers.v1 as vf


class DoublingToolset(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def double(self, n: int) -> int:
        """Double a number."""
        return 2 * n


if __name__ == "__main__":
    DoublingToolset.run()
