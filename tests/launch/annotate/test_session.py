"""The edit protocol, below HTTP."""

import random
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from dotseg.core.volumes.grid import generate_grid
from dotseg.launch.annotate import grid_files, tile_files
from dotseg.launch.annotate.session import AnnotationSession
from dotseg.launch.annotate.units import Edit


def build_edit(edit_id, unit, base, changes, visible_unit=...):
    visible_unit = unit if visible_unit is ... else visible_unit
    return Edit(id=edit_id, visible_unit=visible_unit, units={unit: {"base": base, "changes": changes}})


def read_revision(session, unit):
    return session.read_state(unit)["units"][unit]["revision"]


def merge_items(items, changes):
    return {key: value for key, value in (items | changes).items() if value is not None}


@dataclass
class Client:
    """Does what store.js does."""

    saved: dict = field(default_factory=dict)
    outbox: list = field(default_factory=list)

    def get_displayed_items(self, unit):
        items = self.saved[unit]["items"]
        for edit in self.outbox:
            if unit in edit.units:
                items = merge_items(items, edit.units[unit].changes)
        return items

    def queue_edit(self, edit_id, unit, changes):
        previous_ids = [edit.id for edit in self.outbox if unit in edit.units]
        base = previous_ids[-1] if previous_ids else self.saved[unit]["revision"]
        self.outbox.append(build_edit(edit_id, unit, base, changes))

    def receive_response(self, edit_id, response):
        if self.outbox and self.outbox[0].id == edit_id:
            self.outbox.pop(0)
        for unit, state in response["units"].items():
            if response["timestamp"] >= self.saved.get(unit, {}).get("timestamp", 0):
                self.saved[unit] = state | {"timestamp": response["timestamp"]}


class Simulation:
    """Two clients and a server, over a network that delays, repeats and drops messages."""

    def __init__(self, project, choices_by_unit, check_files, storage_module, write_function, seed):
        self.rng = random.Random(seed)
        self.project = project
        self.choices_by_unit = choices_by_unit  # the possible (key, value) changes
        self.check_files = check_files
        self.failing_write = storage_module, write_function
        self.restart_server()
        self.clients = [Client(), Client()]
        for client in self.clients:
            for unit in choices_by_unit:
                client.receive_response(None, self.session.read_state(unit))
        self.requests = []
        self.responses = []
        self.displayed_items = {}  # by edit id
        self.errors = {}  # the first answer to each edit
        self.expected_items = {unit: {} for unit in choices_by_unit}

    def restart_server(self):
        self.session = AnnotationSession(self.project.open_service())

    def make_edit(self):
        client = self.rng.choice(self.clients)
        unit = self.rng.choice(list(self.choices_by_unit))
        items = client.get_displayed_items(unit)
        key, value = self.rng.choice(self.choices_by_unit[unit])
        edit_id = f"edit {len(self.displayed_items)}"
        self.displayed_items[edit_id] = items
        client.queue_edit(edit_id, unit, {key: None if items.get(key) == value else value})

    def send_request(self):
        for client in self.clients:
            if client.outbox:
                self.requests.append((client, client.outbox[0]))

    def poll_server(self):
        response = self.session.read_state(self.rng.choice(list(self.choices_by_unit)))
        self.responses.append((self.rng.choice(self.clients), None, response))

    def deliver_request(self):
        if not self.requests:
            return
        client, edit = self.requests.pop(self.rng.randrange(len(self.requests)))
        if self.rng.random() < 0.2:
            self.requests.append((client, edit))
        response = self.session.submit_edit(edit)
        if edit.id not in self.errors:
            self.record_first_answer(edit, response["error"])
        assert response["error"] == self.errors[edit.id]
        self.responses.append((client, edit.id, response))

    def record_first_answer(self, edit, error):
        self.errors[edit.id] = error
        ((unit, unit_edit),) = edit.units.items()
        before = self.expected_items[unit]
        after = merge_items(before, unit_edit.changes)
        was_current = self.displayed_items[edit.id] == before
        if error:
            assert not was_current or unit_edit.base in self.errors
        else:
            assert was_current or after == before
            self.expected_items[unit] = after

    def deliver_request_to_full_disk(self):
        def fail_write(*args, **kwargs):
            raise OSError("No space left on device")

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*self.failing_write, fail_write)
            try:
                self.deliver_request()
            except OSError:
                return

    def deliver_response(self):
        if self.responses:
            client, edit_id, response = self.responses.pop(self.rng.randrange(len(self.responses)))
            client.receive_response(edit_id, response)

    def drop_message(self):
        if messages := self.rng.choice([self.requests, self.responses]):
            messages.pop(self.rng.randrange(len(messages)))

    def run_steps(self, step_count):
        weights = {
            self.make_edit: 3,
            self.send_request: 4,
            self.poll_server: 1,
            self.deliver_request: 8,
            self.deliver_request_to_full_disk: 1,
            self.deliver_response: 9,
            self.drop_message: 1,
            self.restart_server: 0.5,
        }
        for step in self.rng.choices(list(weights), list(weights.values()), k=step_count):
            step()
            if step in (self.deliver_request, self.deliver_request_to_full_disk, self.restart_server):
                self.check_state()
        while any(client.outbox for client in self.clients) or self.requests:
            self.send_request()
            while self.requests:
                self.deliver_request()
            while self.responses:
                self.deliver_response()
        self.restart_server()
        self.check_state()
        assert self.errors.keys() == self.displayed_items.keys()
        assert 0 < sum(map(bool, self.errors.values())) < len(self.errors)

    def check_state(self):
        for unit, items in self.expected_items.items():
            assert self.session.read_state(unit)["units"][unit]["items"] == items
        self.check_files(self.expected_items)


@pytest.mark.parametrize("seed", range(6))
def test_tile_files_always_equal_acknowledged_edits(nuclei, seed):
    service = nuclei.open_service(["x", "y"])
    choices_by_unit = {
        nuclei.get_unit(service, "b", column): [("done", True), *((f"{256 * column + 9},9", name) for name in "xy")]
        for column in range(2)
    }

    def check_files(items_by_unit):
        finished = [items for items in items_by_unit.values() if items.get("done")]
        clicks = {key: name for items in finished for key, name in items.items() if key != "done"}
        assert nuclei.read_clicks() == ({"b": clicks} if finished else {})

    Simulation(nuclei, choices_by_unit, check_files, tile_files, "write_atomically", seed).run_steps(300)
    assert not (nuclei.clicks / "replaced").exists()


@pytest.mark.parametrize("seed", range(6))
def test_grid_file_always_equals_acknowledged_edits(grids, seed):
    key = next(iter(grids.open_service().cases))
    choices_by_unit = {f"{key}-{index}": [("done", True), ("3", 1), ("4", 1)] for index in range(2)}

    def check_files(items_by_unit):
        for section, items in zip(grids.read_grid().sections, items_by_unit.values(), strict=False):
            default = 0 if items.get("done") else -1
            assert section.values.tolist() == [items.get(str(index), default) for index in range(len(section.values))]

    Simulation(grids, choices_by_unit, check_files, grid_files, "write_text", seed).run_steps(300)


@pytest.fixture
def section(grids):
    """A session, the id of its first section, and that section's revision."""
    service = grids.open_service()
    session = AnnotationSession(service)
    unit = f"{next(iter(service.cases))}-0"
    return session, unit, read_revision(session, unit)


def test_repeated_edit_is_not_applied_after_its_undo_and_a_restart(grids, section):
    session, unit, revision = section
    click = build_edit("click", unit, revision, {"3": 1})
    session.submit_edit(click)
    session.submit_edit(build_edit("undo", unit, "click", {"3": None}))
    with (grids.grids / ".dotseg-page/edits.jsonl").open("a") as journal:
        journal.write('["truncated by a kill", {')
    assert AnnotationSession(grids.open_service()).submit_edit(click)["error"] == ""
    assert grids.read_hits() == []


def test_finishing_twice_succeeds_but_allows_no_edit_of_unseen_labels(grids, section):
    session, unit, revision = section
    session.submit_edit(build_edit("first", unit, revision, {"3": 1, "done": True}))
    assert session.submit_edit(build_edit("second", unit, revision, {"done": True}))["error"] == ""
    assert "Another tab" in session.submit_edit(build_edit("third", unit, "second", {"4": 1}))["error"]
    assert grids.read_hits() == [3]


def test_hidden_section_can_only_be_finished_as_empty(grids, section):
    session, unit, revision = section
    assert "not on screen" in session.submit_edit(build_edit("hit", unit, revision, {"3": 1}, None))["error"]
    session.submit_edit(build_edit("visible", unit, revision, {"3": 1}))
    assert "not on screen" in session.submit_edit(build_edit("finish", unit, "visible", {"done": True}, None))["error"]
    other_unit = unit.removesuffix("0") + "1"
    session.submit_edit(build_edit("empty", other_unit, revision, {"done": True}, unit))
    assert grids.list_finished_sections() == [1]


def test_hidden_tile_cannot_be_finished(nuclei):
    service = nuclei.open_service()
    session = AnnotationSession(service)
    unit = nuclei.get_unit(service, "a")
    edit = build_edit("finish", unit, read_revision(session, unit), {"done": True}, nuclei.get_unit(service, "b"))
    assert "not on screen" in session.submit_edit(edit)["error"]
    assert nuclei.read_clicks() == {}


@pytest.mark.parametrize("changes", [{"1": 9}, {"99999": 1}, {"-1": 1}])
def test_label_that_does_not_fit_the_grid_is_rejected(grids, section, changes):
    session, unit, revision = section
    assert "does not fit" in session.submit_edit(build_edit("edit", unit, revision, changes))["error"]
    assert grids.read_grid().labelled_point_count == 0


def test_edit_of_a_regenerated_grid_is_rejected(grids, section):
    session, unit, revision = section
    grids.write_grid(generate_grid(grids.read_grid().geometry, 2, (6, 6), 2, np.random.default_rng(1)))
    assert "regenerated" in session.submit_edit(build_edit("edit", unit, revision, {"3": 1}))["error"]
    assert grids.read_grid().labelled_point_count == 0


def test_edit_is_rejected_after_another_program_labels_the_section(grids, section):
    session, unit, revision = section
    grid = grids.read_grid()
    grid.sections[0].values[7] = 1
    grids.write_grid(replace(grid, names={1: "liver"}))
    response = session.submit_edit(build_edit("finish", unit, revision, {"done": True}))
    assert response["error"]
    assert response["units"][unit]["items"] == {"7": 1}
