"""Ctrl-C at any point leaves all of a step or a load, or none of it, and training goes on."""

import itertools
import signal
import sys

import pytest
import torch
from cases import CASE, each, fill, params_of, snapshot, through_a_file, train, weights

import dwindle


def interrupted(action, at):
    """Send a real signal as the `at`th function is entered. False if the action has fewer."""
    count = itertools.count()

    def trace(frame, event, argument):
        if next(count) == at:
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)

    handler, grad = signal.signal(signal.SIGINT, signal.default_int_handler), torch.is_grad_enabled()
    try:
        sys.settrace(trace)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGINT, handler)
        torch.set_grad_enabled(grad)  # torch's own context managers can be cut short.
    return next(count) > at


def mixed():
    return CASE["AdamWR"].build(weights(shapes=[3]) + weights(torch.bfloat16, shapes=[3]), max_grad_norm=1.0)


def loaded():
    optimizer = mixed()
    optimizer.load_state_dict(train(mixed(), 2).state_dict())
    return optimizer


def edited():
    optimizer = train(mixed(), 1)
    optimizer.param_groups[0].update(decay=0.01, moments="compact", eps=0.5)
    return optimizer


STARTS = {
    "first step": mixed,
    "later step": lambda: train(mixed(), 1),
    "after a load": loaded,
    "after an edit": edited,
    "dampened SGD": lambda: CASE["SGD-dampened"].build(weights(shapes=[3, 3]), schedule=dwindle.cosine(9)),
}


def progress(optimizer):
    found = snapshot(optimizer)
    return found["weights"], found["state"], found["groups"][0]["clock"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # As a generator is closed.
@each("start", STARTS)
@each(("name", "stride"), [("numba", 1), ("tensor", 13)])
def test_a_step_is_whole_or_not_taken(start, name, stride, use_kernel):
    use_kernel(name)
    whole = start()
    expected = [progress(whole), progress(train(whole, 1))]
    for at in itertools.count(0, stride):
        optimizer = start()
        fill(params_of(optimizer), 0)
        if not interrupted(optimizer.step, at):
            break
        assert progress(optimizer) in expected, at
        if progress(optimizer) == expected[0]:
            optimizer.step()
        assert progress(optimizer) == expected[1], at
        assert progress(train(optimizer, 1, start=1)) == progress(train(train(start(), 1), 1, start=1)), at
    assert at > 15


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_load_leaves_the_old_state_or_the_new():
    saved = through_a_file(train(mixed(), 3).state_dict())
    old, new = train(mixed(), 1), train(mixed(), 1)
    new.load_state_dict(saved)
    expected = [(snapshot(optimizer), snapshot(train(optimizer, 1))) for optimizer in (old, new)]
    for at in itertools.count():
        optimizer = train(mixed(), 1)
        if not interrupted(lambda optimizer=optimizer: optimizer.load_state_dict(saved), at):
            break
        assert (snapshot(optimizer), snapshot(train(optimizer, 1))) in expected, at
    assert at > 100
