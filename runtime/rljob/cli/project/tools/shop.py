"""The model's tools, as a class in TRL's form. The model reads their docstrings."""


class Shop:
    """Each public method is a tool, except `reset` and a `get_reward()` that would score."""

    def reset(self, prices: dict[str, int], **columns: object) -> None:
        """Begin an episode. The arguments are the columns of its row."""
        self._prices = prices

    def price(self, item: str) -> str:
        """Looks up what one piece of an item costs.

        Args:
            item: The item's name, such as lamp.
        """
        if item not in self._prices:
            return f"There is no {item}. The shop has: {', '.join(self._prices)}."
        return f"{self._prices[item]} dollars"
