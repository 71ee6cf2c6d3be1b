"""Seeded histories of edits, upgrades and failures, in any order and with passes in between or not."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.support.operator import overlay
from tests.support.simulation import LOADING, NO_GPU, READY, Simulation, crashed
from tokenyard_operator.settings import Settings

CRASHED = crashed("BadEngineFlag: no such flag")
EDITS = [
    *({"model": f"org/{name}"} for name in "ab"),
    *({"engine": {"args": [f"--seed={seed}"]}} for seed in (1, 2)),
    *({"workers": {"replicas": count}} for count in (1, 2)),
    *({"frontend": {"limits": {"queue": queue}}} for queue in (1, 2)),
    *({"mediaHosts": hosts} for hosts in ([], ["a.example"])),
]
HELD = [
    {"credentials": {"huggingFace": {"secret": "absent"}}},
    {"workers": {"podTemplate": {"spec": {"hostPID": True}}}},
    {"workers": {"args": ["--seed=$UNSET \\"]}},
]


class History(RuleBasedStateMachine):
    @initialize(rollout=st.sampled_from(["Surge", "Replace"]))
    def start(self, rollout):
        self.surges = rollout == "Surge"
        self.sound = {"workers": {"rollout": rollout}}
        self.cluster = Simulation(**self.sound)

    def serving(self):
        return [name for name, pod in self.cluster.pods_of("workers").items() if pod["status"] == READY]

    @rule(edit=st.sampled_from(EDITS))
    def edit(self, edit):
        self.cluster.spec = self.sound = overlay(self.sound, edit)
        self.step()

    @rule(edit=st.sampled_from(HELD))
    def make_an_edit_that_cannot_be_rolled_out(self, edit):
        self.cluster.spec = overlay(self.sound, edit)

    @rule(tag=st.integers(1, 3), refresh=st.booleans())
    def upgrade(self, tag, refresh):
        self.cluster.settings = Settings.model_validate({"images": {"light": f"light:{tag}"}})
        if refresh:
            self.cluster.annotations["tokenyard.dev/refresh"] = f"{self.cluster.now} {tag}"

    @rule(
        role=st.sampled_from(["workers", "preflight"]), fate=st.sampled_from([LOADING, NO_GPU, CRASHED, None])
    )
    def change_how_new_pods_fare(self, role, fate):
        self.cluster.fate.pop(role, None)
        self.cluster.fate |= {role: fate} if fate else {}

    @rule(choice=st.integers(0, 9), fate=st.sampled_from([READY, CRASHED, None]))
    def change_or_lose_a_worker(self, choice, fate):
        if names := sorted(self.cluster.pods_of("workers")):
            pod = self.cluster.pods.pop(name := names[choice % len(names)])
            self.cluster.pods |= {name: pod | {"status": fate}} if fate else {}

    @rule(seconds=st.sampled_from([0, 60, 1000]))
    def step(self, seconds=0):
        self.cluster.now += seconds
        served = self.serving()
        self.cluster.reconcile()
        self.cluster.run_pods()
        if served and not self.serving():
            assert not self.surges, "the last working replica was removed"
            assert self.verdict_of_the_deployment() in ("PassedPreflight", "Working")

    def verdict_of_the_deployment(self):
        template = self.cluster.objects["Deployment", "chat-workers"]["spec"]["template"]
        name = f"chat-workers-{template['metadata']['labels']['tokenyard.dev/revision']}"
        return self.cluster.objects["ControllerRevision", name]["metadata"]["annotations"][
            "tokenyard.dev/verdict"
        ]

    def teardown(self):
        """It comes to rest as it is. Once the faults are gone, a refresh makes it ready and up to date."""
        if not hasattr(self, "cluster"):
            return
        cluster = self.cluster.settle()
        cluster.fate.clear()
        cluster.pods = {name: pod for name, pod in cluster.pods.items() if pod["status"] == READY}
        cluster.apply(**self.sound).refresh()
        assert [cluster.condition(kind)["status"] for kind in ("Ready", "UpToDate")] == ["True", "True"]
        assert {each.served_name for each in cluster.frontends()} == {self.sound.get("model", "org/model")}
        assert len(self.serving()) == self.sound["workers"].get("replicas", 1)


TestHistories = History.TestCase
TestHistories.settings = settings(max_examples=60, stateful_step_count=30)
