"""A scripted worker that says which weights it has."""

from scaffolding.testing import ScriptedWorker


class Identified(ScriptedWorker):
    def __init__(self, weights, script="It is 1", **options):
        super().__init__(script, **options)
        self.weights, self.asked = weights, 0

    async def model_identity(self):
        self.asked += 1
        return {"weights": self.weights}
