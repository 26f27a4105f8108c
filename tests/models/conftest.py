"""Searches as plain loops, which call `forward(ids)` for a whole sequence's logits at each step."""

import numpy as np
import pytest


@pytest.fixture(scope="session")
def greedy_loop():
    def search(forward, prompt, count, stops=()):
        new = []
        while len(new) < count and not set(new[-1:]) & set(stops):
            new.append(int(forward(prompt + new)[-1].argmax()))
        return new

    return search


@pytest.fixture(scope="session")
def beam_loop():
    def search(forward, prompt, count, beams, stop, penalty):
        running, finished = [(0.0, [])], []
        for length in range(1, count + 1):
            longer = []
            for total, new in running:
                logits = forward(prompt + new)[-1]
                steps = logits - np.logaddexp.reduce(logits)
                longer += [(total + step, [*new, token]) for token, step in enumerate(steps)]
            longer.sort(reverse=True)
            ended = [
                (total, new) for total, new in longer[:beams] if new[-1] == stop or length == count
            ]
            finished += [(total / length**penalty, new) for total, new in ended]
            finished = sorted(finished, reverse=True)[:beams]
            running = [(total, new) for total, new in longer if new[-1] != stop][:beams]
            if len(finished) == beams and running[0][0] / length**penalty <= finished[-1][0]:
                break
        return finished[0][1]

    return search
