"""The scaling, the model, the loss and the clustering."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainrig import ConfigError, load_model
from trainrig.datasets.nps import (
    HitGnnOcModel,
    TorchGraphBatch,
    cluster_hits,
    condensation_terms,
)
from trainrig.models.gravnet import EventTable, GravNet
from trainrig.tasks import ObjectCondensation

A = {
    "x_c": [(0, 0), (0.15, 0.2), (-0.2, 0), (0.6, 0), (1.2, 0.2), (0, -0.8)],
    "beta": [0.9, 0.6, 0.2, 0.7, 0.3, 0.1],
    "logit": [2, 1, -0.5, -1, 0.5, -2],
    "y": [0, 0, 0, 1, 1, -1],
    "cluster_type": [1, 1, 1, 0, 0, 0],
}
B = {
    "x_c": [(0, 0), (0.4, 0), (0, 0.6)],
    "beta": [0.8, 0.4, 0.55],
    "logit": [1.5, 0.0, -1],
    "y": [0, 0, 1],
    "cluster_type": [1, 1, 0],
}
EMPTY = {name: [] for name in A}
SIZES = st.lists(st.integers(0, 14), min_size=1, max_size=5)
SEEDS = st.integers(0, 10**6)


def joined(*events):
    tensors = {name: torch.tensor([v for event in events for v in event[name]]) for name in A}
    sizes = torch.tensor([len(event["y"]) for event in events])
    return tensors | {"batch": torch.repeat_interleave(sizes)}


def terms_of(*events):
    return {name: term.item() for name, term in condensation_terms(**joined(*events)).items()}


def random_hits(sizes, seed):
    torch.manual_seed(seed)
    count = sum(sizes)
    return {
        "x_c": torch.rand(count, 2).double().requires_grad_(),
        "beta": (0.99 * torch.rand(count).double()).requires_grad_(),
        "logit": torch.randn(count).double().requires_grad_(),
        "y": torch.tensor([-1, 0, 2, 7])[torch.randint(4, (count,))],
        "cluster_type": torch.randint(-1, 2, (count,)),
        "batch": torch.repeat_interleave(torch.tensor(sizes)),
    }


def test_hits_are_scaled_inside_the_saved_model(trained):
    predictor = load_model(trained[0])
    batch = predictor.collate([predictor.prepare({"x": [[800, 44]], "pos": [[12, 27]]})])
    x, pos = predictor.scaling.model_inputs(batch)
    assert x.tolist() == [pytest.approx([0.5, 6.685861, -0.2], abs=1e-6)]
    assert pos.tolist() == [pytest.approx([-0.2, 0.5], abs=1e-6)]


@pytest.mark.parametrize(
    ("events", "terms", "total"),
    [
        ([A], [0.067317, 0.389472, 0.2, 0.1, 0.307303], 0.974092),
        ([B], [0.057804, 0.331313, 0.325, 0, 0.318356], 1.032474),
        ([A, B], [0.125121, 0.720786, 0.525, 0.1, 0.625659], 2.006566),
        ([EMPTY, B, EMPTY, A, EMPTY], [0.125121, 0.720786, 0.525, 0.1, 0.625659], 2.006566),
    ],
)
def test_the_loss_matches_the_vectors(events, terms, total):
    names = ["attr", "repul", "coward", "noise", "feat"]
    assert terms_of(*events) == pytest.approx(dict(zip(names, terms, strict=True)), abs=2e-6)
    hits = joined(*events)
    output = [hits.pop(name) for name in ("x_c", "beta", "logit")]
    loss, count = ObjectCondensation().loss(output, TorchGraphBatch(None, **hits, ids=events))
    assert (loss.item(), count) == (pytest.approx(total, abs=2e-6), len(events))


def plain_loss(x_c, beta, logit, y, cluster_type):
    """One event's terms added up, object by object as the formulas have them."""
    charge, is_noise = beta.atanh() ** 2 + 0.3, y == -1
    total = beta[is_noise].sum() / max(1, is_noise.sum())
    objects = [y == label for label in y[~is_noise].unique()]
    for inside in objects:
        centre = beta.where(inside, -1).argmax()
        distance = (x_c - x_c[centre]).norm(dim=1)
        pull = charge[centre] * (charge * distance**2)[inside].mean()
        push = charge[centre] * (charge * (1 - distance).relu())[~inside].sum()
        total = total + pull / max(1, sum(other.sum() > 1 for other in objects))
        total = total + (push / max(1, (~inside).sum()) + 1 - beta[centre]) / len(objects)
    if objects and (is_known := cluster_type >= 0).any():
        errors = torch.nn.functional.softplus(logit * (1 - 2 * cluster_type))
        weighted = charge.where(~is_noise, 0.3) * errors
        total = total + weighted[is_known].sum() / charge[is_known].sum()
    return total


@given(SIZES, SEEDS)
def test_the_loss_and_its_gradients_equal_a_loop_over_events(sizes, seed):
    hits = random_hits(sizes, seed)
    events = zip(*(hits[name].split(sizes) for name in A), strict=True)
    totals = sum(condensation_terms(**hits).values()), sum(plain_loss(*e) for e in events)
    outputs = hits["x_c"], hits["beta"], hits["logit"]
    found, expected = (
        [t, *torch.autograd.grad(t, outputs, materialize_grads=True)] for t in totals
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def test_an_event_of_noise_has_only_the_noise_term():
    expected = {"attr": 0, "repul": 0, "coward": 0, "noise": 1.75 / 3, "feat": 0}
    assert terms_of(B | {"y": [-1, -1, -1]}) == pytest.approx(expected)


def test_a_beta_of_one_counts_as_the_clamp_and_twins_have_gradients():
    assert terms_of(B | {"beta": [1, 0.4, 1]}) == terms_of(B | {"beta": [0.9999, 0.4, 0.9999]})
    hits = joined(B | {"beta": [1.0, 1, 1], "x_c": [(0.5, 0.5)] * 3})
    outputs = hits["x_c"].requires_grad_(), hits["beta"].requires_grad_()
    gradients = torch.autograd.grad(sum(condensation_terms(**hits).values()), outputs)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_an_unknown_trigger_flag_is_left_out():
    known = {name: values[:2] for name, values in B.items()}
    unknown = B | {"cluster_type": [1, 1, -1]}
    assert terms_of(unknown)["feat"] == pytest.approx(terms_of(known)["feat"])


def clusters_of(*events, **rule):
    hits = joined(*events)
    return cluster_hits(hits["x_c"], hits["beta"], hits["logit"], hits["batch"], **rule)


def test_the_papers_rule_matches_the_vector():
    found = clusters_of(A, EMPTY, A)
    assert found["object_ids"].tolist() == [0, 0, 0, 1, -1, -1] * 2
    assert found["trigger_logit"] == pytest.approx([*[1.544940] * 3, -1, 0.5, -2] * 2, abs=1e-6)
    assert found["min_d"] == pytest.approx([0, 0.25, 0.2, 0, 0.4**0.5, 0.8] * 2)


def test_upstreams_rule_is_an_option():
    assert clusters_of(A, clustering="upstream")["object_ids"].tolist() == [0, 1, 0, 2, -1, -1]
    shifted = clusters_of(A, clustering="upstream", empty_idx=0)
    assert shifted["object_ids"].tolist() == [1, 2, 1, 3, 0, 0]


def test_without_a_seed_no_hit_is_assigned():
    found = clusters_of(A, B, beta_thres=0.85)
    assert found["object_ids"][6:].tolist() == [-1] * 3
    assert found["min_d"][6:].tolist() == [np.inf] * 3


@given(SIZES, SEEDS, st.sampled_from(["paper", "upstream"]))
def test_clustering_equals_a_loop_over_events(sizes, seed, rule):
    hits = {name: values.detach() for name, values in random_hits(sizes, seed).items()}
    expected = []
    for x_c, beta in zip(hits["x_c"].split(sizes), hits["beta"].split(sizes), strict=True):
        distances, seeds = torch.cdist(x_c, x_c).numpy(), []
        for hit in (-beta).argsort().tolist() if rule == "paper" else range(len(beta)):
            if beta[hit] > 0.5 and (rule == "upstream" or (distances[hit, seeds] > 0.3).all()):
                seeds.append(hit)
        expected += [d.argmin() if (d <= 0.3).any() else -1 for d in distances[:, seeds]]
    outputs = (hits[name] for name in ("x_c", "beta", "logit", "batch"))
    assert (
        cluster_hits(*outputs, dist_thres=0.3, clustering=rule)["object_ids"].tolist() == expected
    )


def test_equal_betas_cluster_alike_in_any_order():
    x_c, same = np.array([[0.0], [0.4], [0.8]]), np.ones(3)
    expected = cluster_hits(x_c, same, same, 0 * same)["object_ids"]
    for order in ([1, 0, 2], [2, 1, 0]):
        assert (
            cluster_hits(x_c[order], same, same, 0 * same)["object_ids"] == expected[order]
        ).all()


@given(SIZES, SEEDS)
@torch.no_grad()
def test_a_gravnet_layer_pools_the_nearest_others_of_the_same_event(sizes, seed):
    torch.manual_seed(seed)
    layer = GravNet(8, 4, 5, scale=2.0)
    features = torch.randn(sum(sizes), 8)
    batch = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    space, messages, pooled = layer.space(features), layer.message(features), []
    for hit, event in enumerate(batch):
        squares = (space - space[hit]).square().sum(dim=1)
        nearest = [n for n in squares.argsort().tolist() if n != hit and batch[n] == event][:3]
        sent = (
            messages[nearest] * (-2 * squares[nearest, None]).exp()
            if nearest
            else torch.zeros(1, 5)
        )
        pooled.append(torch.cat([sent.sum(0), sent.mean(0), sent.amax(0)]))
    expected = layer.own(features) + layer.pooled(torch.stack(pooled or [torch.zeros(15)]))
    torch.testing.assert_close(layer(features, EventTable(batch), 3), expected)


@pytest.mark.parametrize("sizes", [[0], [1], [2, 0, 1, 3], [2100, 5]])
def test_any_number_of_hits_trains(sizes):
    hits, model = random_hits(sizes, 0), HitGnnOcModel()
    x, pos = torch.rand(sum(sizes), 3), torch.rand(sum(sizes), 2)
    output = model(x, pos, hits["batch"])
    assert [part.shape for part in output] == [(len(x), 2), (len(x), 1), (len(x), 1)]
    terms = condensation_terms(*output, hits["y"], hits["cluster_type"], hits["batch"])
    sum(terms.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("args", [{"d_model": 30}, {"gravnet_k": 0}])
def test_an_unfit_size_is_named(args):
    with pytest.raises(ConfigError, match=f"model.args.{next(iter(args))}"):
        HitGnnOcModel(**args)


def test_an_events_result_depends_on_neither_its_batch_nor_its_row_order(trained, simulated):
    predictor, random = load_model(trained[0]), np.random.RandomState(0)
    records = [
        {"x": np.load(home / "hits.npy"), "pos": np.load(home / "geometry.npy")}
        for home in (simulated / str(number) for number in range(25, 40))
    ]
    together = predictor.predict(records)
    assert together["num_objects"].sum() > len(records)
    for place, record in enumerate(records):
        order = random.permutation(len(record["x"]))
        alone = predictor.predict({name: values[order] for name, values in record.items()})
        assert alone["object_ids"][0].tolist() == together["object_ids"][place][order].tolist()
        for name in ("x_c", "beta", "trigger_logit"):
            np.testing.assert_allclose(alone[name][0], together[name][place][order], atol=1e-4)
