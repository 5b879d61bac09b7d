from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dotseg.core.errors import DotsegError
from dotseg.datamodules.groups import assign_groups
from dotseg.datamodules.splits import select_held_out_indices


@given(st.integers(0, 1000))
def test_only_image_of_class_is_never_held_out(seed):
    counts = [Counter(common=5) for _ in range(9)] + [Counter(common=5, rare=2), Counter()]
    held = select_held_out_indices(counts, "abcdefghijk", 0.2, seed)
    assert len(held) >= 2
    assert 9 not in held
    assert any(counts[index] for index in held)


def test_two_images_are_too_few_to_hold_one_out():
    assert select_held_out_indices([Counter(a=5), Counter(a=6)], "ab", 0.3, 0) == []


@given(st.lists(st.sampled_from("abcdefgh"), min_size=1, max_size=40), st.integers(0, 99))
def test_groups_are_never_split(groups, seed):
    held = select_held_out_indices([Counter(a=3)] * len(groups), groups, 0.3, seed)
    assert not {groups[i] for i in held} & {group for i, group in enumerate(groups) if i not in held}
    assert 3 * len(held) <= len(groups)


def select_names(names, seed, previous_names=()):
    indices = select_held_out_indices([Counter(a=3)] * len(names), names, 0.1, seed, (), previous_names)
    return {names[index] for index in indices}


def test_validation_set_does_not_depend_on_other_images_or_their_order():
    names = [f"image_{number}" for number in range(200)]
    held_out_names = select_names(names, seed=0)
    assert 10 <= len(held_out_names) <= 30
    assert select_names(names[::-1], seed=0) == held_out_names != select_names(names, seed=1)
    for removed_name in names[:20]:
        assert select_names([name for name in names if name != removed_name], 0) == held_out_names - {removed_name}


@given(st.integers(3, 30), st.integers(-1, 30), st.integers(0, 99))
def test_previous_validation_images_stay_when_images_are_added_or_removed(image_count, added_count, seed):
    names = [f"image_{number}" for number in range(image_count)]
    previous_names = select_names(names, seed)
    assert previous_names
    assert select_names(names, seed, previous_names) == previous_names
    new_names = [f"image_{number}" for number in range(image_count + added_count)]
    assert select_names(new_names, seed, previous_names) >= previous_names & set(new_names)


def test_assign_groups_derives_groups_from_tile_and_subject_names():
    names = [
        "a [x=0,y=0,w=9,h=9]",
        "a [d=2.0,x=9,y=0,w=9,h=9]",
        "b_x0_y64",
        "b_x64_y0",
        "sub-01/anat/sub-01_T1w",
        "c_1",
    ]
    assert assign_groups(names, None) == ["a", "a", "b", "b", "sub-01", "c_1"]


@pytest.mark.parametrize(
    "pattern",
    [
        "slide [x={},y=0,w=256,h=256,z=2]",
        "slide [d=2,5,x={},y=0,w=256,h=256,z=2,t=1]-labelled",
        "slide (1.00, {}, 0, 256, 256)",
        "slide_x{}_y0_w256_h256_z2",
    ],
)
def test_assign_groups_gives_tiles_their_slide(pattern):
    assert assign_groups([pattern.format(0), pattern.format(256), "slide (2)"], None) == ["slide", "slide", "slide (2)"]


def test_group_table_must_list_every_input_once(tmp_path):
    table = tmp_path / "groups.csv"
    table.write_text("Cohort 2\nPatient_ID;File name\nP1;A.png\np1;x/b.png\nP2;c\nP9;unused\n")
    assert assign_groups(["a", "x/b", "c"], table) == ["p1", "p1", "p2"]
    with pytest.raises(DotsegError, match=r"groups\.csv: has no group for d"):
        assign_groups(["a", "d"], table)
    table.write_text("name,group\na,1\na.png,2\n")
    with pytest.raises(DotsegError, match="line 3: gives a a second group"):
        assign_groups(["a"], table)
