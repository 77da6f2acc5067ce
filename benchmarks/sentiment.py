"""Does searching raise the reward? One sample, best-of-N and beam search, with a sentiment classifier as the reward."""

import argparse
import statistics

from scaffolding import Prompt, Sampling, Scaffold
from scaffolding.controllers import BeamSearch, BestOfN
from scaffolding.workers import ClassifierWorker, TorchWorker

SUBJECTS = ["film", "hotel", "concert", "novel", "restaurant", "flight"]
OPENINGS = ["The {} was", "I did not expect the {} to", "My main complaint about the {} is", "After an hour, the {}"]
METHODS = {
    "one sample": BestOfN(n=1),
    "best-of-8": BestOfN(n=8),
    "beam search, width 8": BeamSearch(n=8, step=None, step_tokens=8),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    reward = ClassifierWorker("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    prompts = [Prompt(text=opening.format(subject)) for subject in SUBJECTS for opening in OPENINGS]
    with Scaffold(TorchWorker(parser.parse_args().model), reward) as scaffold:
        for name, controller in METHODS.items():
            sampling = Sampling(max_tokens=32, temperature=0.8, top_p=1, top_k=0)
            results = list(scaffold.map_sync(controller, prompts, sampling=sampling, seed=1))
            if errors := [error for result in results for error in result.errors]:
                raise errors[0]
            scores = [result.score for result in results]
            error = statistics.stdev(scores) / len(scores) ** 0.5
            tokens = statistics.mean(result.usage.completion_tokens for result in results)
            print(f"{name:22} mean reward {statistics.mean(scores):.4f} ± {error:.4f}, {tokens:.0f} tokens a prompt")
