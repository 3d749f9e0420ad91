from rljob.task.environment import Environment, Step


class Quiz(Environment):
    """Shows a list once. Asks for its last digit, and in a second turn for its first."""

    def start(self, prompt, row):
        self.digits = prompt.split()
        self.turn = 0
        return f"List: {prompt}. Last:"

    def step(self, text):
        self.turn += 1
        name, digit = ("last", self.digits[-1]) if self.turn == 1 else ("first", self.digits[0])
        right = float(text.strip() == digit)
        return Step(". First:", reward=right / 2, done=self.turn == 2, metrics={name: right})
