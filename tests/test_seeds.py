"""Each piece of work has random streams of its own, which depend on its key and on nothing else."""

import random

import numpy as np
import pytest
import torch

import onward
from onward import OnwardError, seeds
from onward.data.loading import Loader, Request
from processes import call


def draws():
    """Raw words from each global generator. All three are Mersenne Twisters, so they could coincide."""
    return [
        tuple(torch.empty(4, dtype=torch.int32).random_().tolist()),
        tuple((np.random.randint(2**32, size=4, dtype="u4") % 2**31).tolist()),
        tuple(random.getrandbits(32) % 2**31 for _ in range(4)),
    ]


class Draws:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return draws()


def assert_no_word_is_shared(streams):
    words = [word for stream in streams for word in stream]
    assert len(set(words)) == len(words)


def test_no_two_steps_slices_epochs_purposes_or_libraries_share_a_stream():
    onward.seed(0)
    streams = draws()
    with onward.Run("run") as run:
        streams += draws()
        for _ in run.epochs(3):
            streams += draws()
            for step in run.steps(Draws(), 2, slices=2, collate=lambda rows: rows[0]):
                streams += draws()
                for first_pass in (True, False):
                    for loaded in step:
                        streams += draws() + loaded * first_pass
                    streams += draws()
            streams += draws()
        streams += draws()

    assert len(streams) == 3 * (3 + 3 * (2 + 2 * 9))
    assert_no_word_is_shared(streams)


def test_keys_that_add_or_join_to_the_same_share_no_stream():
    streams = []
    for seed, *numbers in [(0, 1, 0), (1, 0, 0), (0, 0, 1), (0, 1), (0, 11, 1), (0, 1, 11), (2**32, 1, 0)]:
        seeds.seed_globals(seed, "step", *numbers)
        streams += draws()

    assert_no_word_is_shared(streams)


def test_seeds_0_to_999_all_differ_in_dropout():
    masks = set()
    for seed in range(1000):
        seeds.seed_globals(seed, "step", 0, 0, 0)
        masks.add(torch.dropout(torch.ones(64), 0.5, True).numpy().tobytes())

    assert len(masks) == 1000


def test_seeds_0_to_999_all_differ_in_workers():
    request = Request("load", 0, seeds.Moment(0, 0), {0: [0]})

    class EachSeed(Draws):
        """One worker serves all seeds, since starting a thousand would take a minute."""

        def __getitem__(self, index):
            assert torch.utils.data.get_worker_info() is not None
            return [next(Loader(Draws(), list, seed, 0).load([request]))[0][0] for seed in range(1000)]

    (loaded,) = call(lambda: list(Loader(EachSeed(), list, 0, 1).load([request]))).ok().value

    assert len({stream for streams in loaded[0][0] for stream in streams}) == 3000


def test_a_stream_does_not_depend_on_what_was_drawn_before():
    def normals():
        onward.seed(5)
        return torch.randn(1).item(), torch.randn(1).double().item(), np.random.randn(), random.gauss()

    assert normals() == normals() == normals()  # an odd draw leaves half a pair in a cache


def test_torchs_twister_is_filled_whole():
    """Holds the layout of torch's state: its numbers must be those of a twister with all our words."""
    words = np.frombuffer(seeds.entropy((9, "torch", "set-up"), 4 * 625), "<u4")
    twister = random.Random()
    twister.setstate((3, (*words[1:].tolist(), 624), None))
    onward.seed(9)

    drawn = torch.empty(700, dtype=torch.int32).random_()
    assert drawn.tolist() == [twister.getrandbits(32) % 2**31 for _ in drawn]


def test_the_streams_never_change_between_versions():
    def first_words():
        return [stream[0] for stream in draws()]

    onward.seed(7)
    words = {"set-up": first_words()}
    with onward.Run("run") as run:
        words["start"] = first_words()
        for _ in run.epochs(1):
            words["epoch start"] = first_words()
            for step in run.steps(Draws(), 2, slices=2, collate=lambda rows: rows[0]):
                words["before slices"] = first_words()
                for loaded in step:
                    words["load"], words["slice"] = [stream[0] for stream in loaded], first_words()
                words["after slices"] = first_words()
            words["epoch end"] = first_words()
    words["end"] = first_words()
    words["keyed"] = torch.randint(2**20, (3,), generator=onward.generator("mask", 3)).tolist()

    assert words == {
        "set-up": [812780548, 1071819218, 458879876],
        "start": [1618575578, 2124124904, 1603908829],
        "epoch start": [626589511, 2056063303, 341540277],
        "before slices": [1046243097, 935199004, 470448153],
        "load": [582124046, 371191688, 1067661709],
        "slice": [362387862, 1811120476, 1875011382],
        "after slices": [1908020784, 576715789, 1935622666],
        "epoch end": [251370443, 229659327, 1507899161],
        "end": [1773236556, 1895193680, 611526051],
        "keyed": [289878, 946263, 597053],
    }


def test_batches_and_one_slice_draw_the_same():
    with onward.Run("a", seed=0) as run:
        plain = [draws() for _ in run.batches(steps=2)]
    with onward.Run("b", seed=0) as run:
        assert [draws() for step in run.steps(steps=2, slices=1) for _ in step] == plain


def test_a_keyed_generator_depends_on_the_seed_and_its_key_alone():
    def draw(seed, *key):
        onward.seed(seed)
        return torch.rand(2, generator=onward.generator(*key)).numpy().tobytes()

    keys = [(0,), (1,), (0, 1), (0, "1"), (0, 1, 0), (0, "a", "b"), (0, "ab"), (0, 1 + 2**64), (0, -1)]
    assert len({draw(*key) for key in keys}) == len(keys)
    assert draw(np.int64(3), np.str_("a"), np.int32(1), torch.tensor(2)) == draw(3, "a", 1, 2)


def test_a_run_takes_its_seed_from_onward_seed_unless_given_one():
    def first_step(folder, default, **seed):
        onward.seed(default)
        with onward.Run(folder, **seed) as run:
            return [draws() for _ in run.batches(steps=1)]

    assert first_step("a", 4) == first_step("b", 5, seed=4) != first_step("c", 5)


@pytest.mark.parametrize("value", [1.5, "1", [1]])
def test_a_seed_must_be_a_whole_number(value):
    for seeded in (onward.seed, lambda seed: onward.Run("run", seed=seed)):
        with pytest.raises(OnwardError, match="seed must be a whole number"):
            seeded(value)


def test_a_key_must_be_made_of_whole_numbers_and_text():
    with pytest.raises(OnwardError, match=r"whole numbers and text, not \('mask', 0\.5\)"):
        onward.generator("mask", 0.5)
