"""Who can reach the API, at rest and while an edit is held up."""

from base64 import b64encode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.simulation import LOADING, NO_GPU, READY, Simulation, unschedulable

KEYS = {"apiKeys": {"secret": "keys"}}
PUBLIC = {"type": "LoadBalancer"}
OWN_NAMESPACE = [[{"podSelector": {}}]]


def secret(**entries):
    return {
        "type": "Opaque",
        "data": {name: b64encode(text.encode()).decode() for name, text in entries.items()},
    }


def namespace(name):
    return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}


def serving(values=None, **spec):
    cluster = Simulation(values, **spec)
    cluster.secrets["keys"] = secret(alice="sesame")
    assert cluster.settle().condition("Ready")["status"] == "True"
    return cluster


HOLDS = {
    "a new name and no spare GPU": {"servedName": "new"},
    "a missing pull Secret": {"credentials": KEYS | {"registries": ["absent"]}},
    "a refused template": {"frontend": {"podTemplate": {"spec": {"hostNetwork": True}}}},
}


@pytest.mark.parametrize("hold", HOLDS)
def test_keys_reach_the_frontends_whatever_holds_the_edit_and_a_load_balancer_waits(hold):
    cluster = serving()
    cluster.fate["workers"] = NO_GPU
    spec = {"credentials": KEYS} | HOLDS[hold]
    cluster.apply(**spec | {"frontend": spec.get("frontend", {}) | {"service": PUBLIC}})
    (frontend,) = cluster.frontends()
    assert frontend.api_keys and frontend.served_name == "org/model"
    cluster.now = 1000
    assert cluster.settle().condition("Stalled")["status"] == "True"
    assert cluster.service()["spec"]["type"] == "ClusterIP"

    cluster.fate.clear()
    cluster.apply(credentials=KEYS, servedName="newer", frontend={"service": PUBLIC})
    (frontend,) = cluster.frontends()
    assert frontend.api_keys and frontend.served_name == "newer"
    assert (cluster.service()["spec"]["type"], cluster.api_rules()) == ("LoadBalancer", ["everyone"])


def test_nothing_opens_and_status_says_so_until_the_last_keyless_frontend_has_gone():
    cluster = serving()
    cluster.spec = {"credentials": KEYS, "frontend": {"service": PUBLIC}}
    cluster.reconcile()
    assert cluster.service()["spec"]["type"] == "ClusterIP"
    assert cluster.api_rules() == OWN_NAMESPACE
    assert cluster.condition("CredentialsReady")["status"] == "False"
    assert cluster.settle().condition("CredentialsReady")["status"] == "True"
    revisions = [
        name for kind, name in cluster.objects if kind == "ControllerRevision" and "frontend" in name
    ]
    assert len(revisions) == 2, "the frontends were replaced more than once"


def test_keyless_frontends_are_stopped_if_those_with_keys_cannot_start():
    cluster = serving()
    cluster.fate["frontend"] = unschedulable("Insufficient cpu")
    cluster.apply(credentials=KEYS)
    cluster.now += 60
    assert not cluster.settle().frontends()
    assert cluster.condition("Ready")["reason"] == "Unschedulable"


def test_every_other_restriction_also_takes_effect_while_the_edit_is_held():
    cluster = serving(
        credentials=KEYS,
        mediaHosts=["a.example", "b.example"],
        cache={"sharedBetweenCallers": True},
        frontend={"service": PUBLIC, "allowFrom": [namespace("a"), namespace("b")]},
    )
    cluster.fate["workers"] = NO_GPU
    cluster.secrets["others"] = secret(bob="sesame")
    cluster.apply(
        servedName="new",
        credentials={"apiKeys": {"secret": "others"}},
        mediaHosts=["b.example", "c.example"],
        frontend={"allowedOrigins": ["https://app.example"], "allowFrom": [namespace("b"), namespace("c")]},
    )
    (frontend,) = cluster.frontends()
    assert (frontend.media_host, frontend.share_cache) == (("b.example",), False)
    assert frontend.allowed_origin == ("https://app.example",)
    assert all("others" in str(pod["spec"]["volumes"]) for pod in cluster.pods_of("frontend").values())
    assert (cluster.service()["spec"]["type"], cluster.api_rules()) == ("ClusterIP", [[namespace("b")]])


def test_a_private_model_stays_private_until_the_public_one_has_replaced_it():
    internal = PUBLIC | {"annotations": {"example.com/internal": "true"}}
    cluster = serving(credentials=KEYS, frontend={"service": internal, "allowFrom": [namespace("a")]})
    cluster.fate["workers"] = NO_GPU
    cluster.apply(model="org/public", networkPolicy=False, frontend={"service": PUBLIC})
    assert all(frontend.api_keys for frontend in cluster.frontends())
    assert cluster.service()["metadata"]["annotations"] == internal["annotations"]
    assert cluster.api_rules() == [[namespace("a")]]


@pytest.mark.parametrize("private", [{"credentials": KEYS}, {}])
def test_nothing_opens_while_one_worker_of_the_earlier_model_is_left(private):
    cluster = serving(workers={"replicas": 2}, **private)
    cluster.fate["workers"] = LOADING
    cluster.apply(model="org/public", workers={"replicas": 2}, frontend={"service": PUBLIC})
    first, second = (pod for pod in cluster.pods.values() if pod["status"] == LOADING)

    first["status"] = READY
    assert cluster.settle().service()["spec"]["type"] == "ClusterIP"
    assert [bool(frontend.api_keys) for frontend in cluster.frontends()] == [bool(private)]
    second["status"] = READY
    assert cluster.settle().service()["spec"]["type"] == "LoadBalancer"
    assert [frontend.api_keys for frontend in cluster.frontends()] == [None]


def test_a_template_may_take_the_keys_from_another_volume():
    volume = {"name": "api-keys", "secret": {"secretName": "other"}}
    cluster = serving(credentials=KEYS, frontend={"podTemplate": {"spec": {"volumes": [volume]}}})
    assert all("other" in str(pod["spec"]["volumes"]) for pod in cluster.pods_of("frontend").values())


SPECS = st.fixed_dictionaries(
    {},
    optional={
        "model": st.just("org/other"),
        "credentials": st.sampled_from(
            [KEYS, {"apiKeys": {"secret": "absent"}}, KEYS | {"registries": ["absent"]}]
        ),
        "mediaHosts": st.sampled_from([["a.example"], ["b.example"]]),
        "workers": st.just({"rollout": "Replace"}),
        "frontend": st.fixed_dictionaries(
            {},
            optional={
                "service": st.just(PUBLIC),
                "allowedOrigins": st.sampled_from([["*"], ["https://a.example"], ["https://b.example"]]),
                "podTemplate": st.just({"spec": {"hostNetwork": True}}),
            },
        ),
    },
)
FATES = st.dictionaries(st.sampled_from(["workers", "frontend"]), st.just(NO_GPU))


@settings(max_examples=30)
@given(st.lists(st.tuples(SPECS, FATES), max_size=5))
def test_after_any_edits_and_failures_no_frontend_allows_more_than_the_spec(history):
    cluster = serving()
    cluster.now = 1000
    for spec, cluster.fate in history:
        for frontend in cluster.apply(**spec).frontends():
            assert frontend.api_keys or "credentials" not in spec
            assert set(frontend.media_host) <= set(spec.get("mediaHosts", []))
        assert cluster.service()["spec"]["type"] == "ClusterIP" or "service" in spec["frontend"]


@pytest.mark.parametrize(
    ("values", "spec", "rules", "admits"),
    [
        ({}, {}, OWN_NAMESPACE, "Namespace"),
        ({}, {"credentials": KEYS}, ["everyone"], "Everyone"),
        ({}, {"frontend": {"service": {"type": "NodePort"}}}, ["everyone"], "Everyone"),
        ({"allowFrom": [namespace("a")]}, {"credentials": KEYS}, [[namespace("a")]], "AllowFrom"),
        (
            {"allowFrom": [namespace("a")]},
            {"frontend": {"allowFrom": [{"namespaceSelector": {}}]}},
            [[{"namespaceSelector": {}}]],
            "AllowFrom",
        ),
    ],
)
def test_a_keyless_api_admits_only_its_own_namespace_unless_told_otherwise(values, spec, rules, admits):
    cluster = serving(values, **spec)
    assert (cluster.api_rules(), cluster.status["admits"]) == (rules, admits)
    assert ("own namespace" in cluster.condition("Ready")["message"]) == (admits == "Namespace")


def test_admitting_others_and_sharing_the_cache_restart_no_worker():
    cluster = serving()
    pods = set(cluster.pods)
    assert set(cluster.apply(frontend={"allowFrom": [namespace("a")]}).pods) == pods
    cluster.apply(cache={"sharedBetweenCallers": True})
    assert pods & cluster.pods.keys() == cluster.pods_of("workers").keys()
    assert all(frontend.share_cache for frontend in cluster.frontends())


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"a": "sesame", "b": "sesame\n"}, "b has the same key as a"),
        ({"a": "x", "b": "sesame\ny"}, "b is not one line"),
    ],
)
def test_a_key_that_cannot_work_is_named_and_holds_no_edit_up(entries, words):
    cluster = serving(credentials=KEYS)
    cluster.secrets["keys"] = secret(**entries)
    cluster.apply(credentials=KEYS, frontend={"limits": {"queue": 7}})
    found = cluster.condition("CredentialsReady")
    assert found["status"] == "False" and words in found["message"] and "sesame" not in found["message"]
    assert [frontend.queue for frontend in cluster.frontends()] == [7]


def balancer(*ranges):
    return {"service": {"type": "LoadBalancer", "loadBalancerSourceRanges": list(ranges)}}


@pytest.mark.parametrize(
    ("before", "after", "meanwhile"),
    [
        ([], ["192.0.2.0/24"], ["192.0.2.0/24"]),
        (["192.0.2.0/24"], [], ["192.0.2.0/24"]),
        (["192.0.2.0/24", "2001:db8::/32"], ["192.0.2.0/25", "198.51.100.0/24"], ["192.0.2.0/25"]),
        (["192.0.2.0/24"], ["198.51.100.0/24"], ["192.0.2.0/24"]),
    ],
)
def test_a_load_balancers_ranges_narrow_at_once_and_widen_with_the_rollout(before, after, meanwhile):
    cluster = Simulation(frontend=balancer(*before))
    cluster.fate["workers"] = NO_GPU
    cluster.apply(model="org/other", frontend=balancer(*after))
    assert cluster.service()["spec"]["loadBalancerSourceRanges"] == meanwhile
    cluster.fate.clear()
    cluster.apply(frontend=balancer(*after))
    assert cluster.service()["spec"].get("loadBalancerSourceRanges", []) == after


def test_a_type_of_service_that_the_chart_forbids_is_never_made():
    cluster = Simulation({"allow": {"serviceTypes": ["NodePort"]}}, frontend=balancer())
    assert (cluster.service()["spec"]["type"], cluster.status["admits"]) == ("ClusterIP", "Namespace")
    assert cluster.condition("Stalled")["reason"] == "ServiceRefused"
    assert cluster.apply(frontend={"service": {"type": "NodePort"}}).condition("Ready")["status"] == "True"
