"""The tree gate's inputs against direct counting, and what it may and may not see."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from helpers import (
    FLOAT32_TOLERANCE,
    MLP,
    TREE,
    TREE_VIEWS,
    TWO_FILES,
    fit_model,
    make_fold,
    make_prose,
    run_cell,
    write_file,
)

import harness
from harness import Batch, Candidates, HarnessError, Pool, Vectors
from harness.plugins._network.layers import INPUT_SCALE
from harness.plugins._tree.counts import COUNT_SCALE, ODDS_SCALE
from harness.plugins._tree.encoder import BatchEncoder, TreeIndex
from harness.plugins._tree.history import CONTEXT_TIME_CONSTANTS, SMALL_COUNT_FACTOR
from harness.plugins._tree.lexicon import build_lexicons
from harness.plugins._tree.vectors import PRIOR_POSITIONS, WHITENING_DAMPING
from harness.plugins.ablate import ablate
from harness.plugins.explain import explain_prediction
from harness.plugins.generate import generate
from harness.plugins.model import LanguageModel

SPAN = 2
SIZE = 3


def parity(text):
    return text.tokens % 2


def pool(text):
    return Pool(text.tokens, (text.tokens >= 0) & (text.tokens % 3 == 0), SPAN, [SIZE])


def encode_count(count):
    return COUNT_SCALE * math.log1p(count)


@pytest.mark.parametrize("seed", range(4))
def test_inputs_match_direct_counting(seed):
    generator = np.random.default_rng(seed)
    documents = ["".join(generator.choice(list("aabbcdefgh"), length)) for length in (150, 90, 40)]
    config = {
        "corpus": {"text": documents},
        "model": {"depth": 2, "features": [], "views": [parity, pool], "adaptive": True},
    }
    language_model = LanguageModel.fit(config, [item for item in TREE if "views" not in item])
    gate = language_model.get_model()
    lexicon = gate.lexicon
    counts = language_model.counts
    text = counts.text
    tokens = text.tokens.tolist()
    fold, positions = make_fold(text, 20, 3, seed % 3)
    counted_positions = np.setdiff1d(text.find_target_positions(), positions).tolist()

    batch = Batch(counts, text, positions, 2, fold)
    encoder = BatchEncoder(TreeIndex(gate, counts, lexicon, is_cross_fitted=True), batch)
    decisions, _ = lexicon.list_path_decisions(text.tokens[positions])
    inputs = np.empty((len(decisions.nodes), encoder.width), np.int8)
    encoder.encode(slice(0, len(positions)), decisions, inputs)

    def list_members(position, count):
        document_start = max(index for index in range(position) if tokens[index] < 0)
        return [token for token in tokens[document_start + 1 : position] if token % 3 == 0][-count:]

    def sum_sides(weights, node):
        nodes = lexicon.nodes
        left = lexicon.leaf_tokens[nodes.starts[node] : nodes.splits[node]]
        right = lexicon.leaf_tokens[nodes.splits[node] : nodes.stops[node]]
        return [sum(weights[token] for token in side) for side in (left, right)]

    steps = {position: step for step, position in enumerate(text.find_target_positions())}
    for position_index, position in enumerate(positions):
        step = steps[position]
        previous = tokens[position - 1]
        if previous < 0:
            continue
        bigrams = Counter(tokens[i] for i in counted_positions if tokens[i - 1] == previous)
        by_parity = Counter(
            tokens[i]
            for i in counted_positions
            if tokens[i - 1] >= 0 and (tokens[i - 1] - previous) % 2 == 0
        )
        pooled = Counter()
        for member in list_members(position, SIZE):
            for index in counted_positions:
                pooled[tokens[index]] += list_members(index, SPAN).count(member)
        decayed = Counter()
        for index, earlier_step in steps.items():
            if earlier_step < step and tokens[index - 1] == previous:
                decayed[tokens[index]] += math.exp(
                    (earlier_step - step) / CONTEXT_TIME_CONSTANTS[0]
                )

        for decision in range(*decisions.offsets[position_index : position_index + 2]):
            node = decisions.nodes[decision]
            actual = {name: inputs[decision, columns] for name, columns in encoder.columns.items()}
            share = encoder.priors.right_shares[node]
            for name, weights in (("depth 1", bigrams), ("parity", by_parity)):
                left, right = sum_sides(weights, node)
                log_odds = math.log((right / share + 1) / (left / (1 - share) + 1))
                type_counts = sum_sides(Counter(weights.keys()), node)
                expected = list(map(encode_count, [left, right, weights.total(), *type_counts]))
                expected.insert(2, ODDS_SCALE * log_odds)
                assert actual[name] == pytest.approx(expected, abs=0.6)
            assert actual["pool"][3] == pytest.approx(
                encode_count(sum(sum_sides(pooled, node))), abs=0.6
            )
            expected = [
                encode_count(SMALL_COUNT_FACTOR * item) for item in sum_sides(decayed, node)
            ]
            assert actual["adaptive depth 1"][2:4] == pytest.approx(expected, abs=0.6)


def encode_paths(language_model, batch):
    """Yield the position, the tokens on each side, and the inputs of each decision."""
    gate = language_model.get_model()
    encoder = BatchEncoder(gate.list_trees(batch)[0], batch)
    decisions, _ = gate.lexicon.list_path_decisions(batch.targets)
    inputs = np.empty((len(decisions.nodes), encoder.width), np.int8)
    encoder.encode(slice(0, len(batch)), decisions, inputs)
    nodes = gate.lexicon.nodes
    for position, node, row in zip(
        batch.positions.repeat(np.diff(decisions.offsets)), decisions.nodes, inputs, strict=True
    ):
        left = gate.lexicon.leaf_tokens[nodes.starts[node] : nodes.splits[node]]
        right = gate.lexicon.leaf_tokens[nodes.splits[node] : nodes.stops[node]]
        yield position, (left, right), {name: row[part] for name, part in encoder.columns.items()}


@pytest.mark.parametrize("time_constant", [0, 2])
@pytest.mark.parametrize("has_fold", [False, True])
def test_vector_and_candidate_inputs_match_their_definitions(time_constant, has_fold):
    generator = np.random.default_rng(time_constant)
    table = generator.normal(size=(9, 3))
    documents = ["".join(generator.choice(list("aabbcdefgh"), length)) for length in (150, 90, 40)]

    def compute_vectors(text):
        vectors = np.zeros((len(text.tokens), 3))
        for index in np.flatnonzero(text.tokens >= 0):
            for age in range(max(1, 4 * time_constant)):
                if text.tokens[index - age] < 0:
                    break
                vectors[index] += table[text.tokens[index - age]] * math.exp(-age / 2)
            vectors[index] /= np.linalg.norm(vectors[index])
        return vectors

    def mine(text):
        return {
            "table": Vectors(table, time_constant),
            "array": compute_vectors(text),
            "same": Candidates(text.tokens, text.tokens / 4),
        }

    config = {"corpus": {"text": documents}, "model": {"views": [mine]}}
    language_model = LanguageModel.fit(config, [item for item in TREE if "views" not in item])
    text = language_model.counts.text
    fold, positions = make_fold(text, 20, 3, 1)
    targets = text.find_target_positions()
    counted = np.setdiff1d(targets, positions) if has_fold else targets
    vectors = np.roll(compute_vectors(text), 1, axis=0)
    covariance = np.cov(vectors[targets].T, bias=True)
    precision = np.linalg.inv(covariance + WHITENING_DAMPING * covariance.trace() / 3 * np.eye(3))
    vectors -= vectors[targets].mean(axis=0)

    batch = Batch(language_model.counts, text, positions, 2, fold if has_fold else None)
    for position, sides, inputs in encode_paths(language_model, batch):
        members = [vectors[counted[np.isin(text.tokens[counted], side)]] for side in sides]
        node_mean = np.vstack(members).sum(axis=0) / max(1, sum(map(len, members)))
        scores = []
        for rows in members:
            mean = (rows.sum(axis=0) + PRIOR_POSITIONS * node_mean) / (len(rows) + PRIOR_POSITIONS)
            scores.append((vectors[position] - mean / 2) @ precision @ mean)
        expected = INPUT_SCALE * np.arcsinh([*scores, scores[1] - scores[0]])
        assert inputs["mine.table"] == pytest.approx(expected, abs=0.65)
        assert inputs["mine.array"] == pytest.approx(expected, abs=0.65)

        candidate = text.tokens[position - 1]
        has_candidate = np.array([candidate in side for side in sides])
        expected = INPUT_SCALE * np.append(has_candidate, has_candidate * candidate / 4)
        assert inputs["mine.same"].tolist() == expected.tolist()


def test_ensemble_averages_different_trees_with_one_network():
    single, ensemble = (
        fit_model(*TREE, TREE_VIEWS, "corpus.unit=word", f"tree.ensemble={count}")
        for count in (1, 3)
    )
    gate = ensemble.get_model()
    np.testing.assert_equal(gate.state["network"], single.get_model().state["network"])
    assert len({lexicon.leaf_tokens.tobytes() for lexicon in gate.lexicons}) == 3
    text = make_prose(300, 1)
    distributions = []
    for index in range(3):
        member = type(gate)(gate.components)
        member.state = gate.state | {
            key: gate.state[key][index] for key in ("leaf_tokens", "splits")
        }
        single.components.models["gate"] = member
        distributions.append(single.distributions(text))
    ensemble.save("model.bin")
    actual = LanguageModel.load("model.bin").distributions(text)
    assert actual == pytest.approx(np.mean(distributions, axis=0))


def test_match_view_copies_from_the_scored_text_and_is_labelled():
    generator = np.random.default_rng(0)
    phrases = ["".join(generator.choice(list("abcdefgh"), 25)) for _ in range(400)]
    write_file("corpus.txt", "".join(phrase * 3 for phrase in phrases))
    static = run_cell(*TREE)["heldout"]["gate"]
    adaptive = run_cell(*TREE, "model.views=match", "tree.epochs=5", out="out")["heldout"]["gate"]
    assert adaptive["ppl"] < 0.5 * static["ppl"]
    assert (static["label"], adaptive["label"]) == ("", "adaptive")
    assert LanguageModel.load("out").get_model().label == "adaptive"


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("harness.Vectors(np.ones((2, 3)))", "a row for each"),
        ("harness.Vectors(np.full((99, 3), np.nan))", "finite"),
        ("harness.Vectors(np.ones((99, 3)), -1)", "must be from 0"),
        ("harness.Vectors(np.ones((99, 3)) * len(text.tokens))", "looks ahead"),
        ("np.eye(99)[np.roll(text.tokens, -1)]", "looks ahead"),
        ("harness.Candidates(np.roll(text.tokens, -1), np.ones(len(text.tokens)))", "looks ahead"),
        ("harness.Candidates(text.tokens, 1.0)", "one for each token"),
    ],
)
def test_invalid_vectors_and_candidates_are_refused(expression, message):
    source = "import numpy as np, harness\n@harness.plugin('view')\ndef view(text): return "
    write_file("plugins/mine.py", source + expression)
    with pytest.raises(HarnessError, match=f"mine.*{message}"):
        run_cell(*TREE, "model.views=mine")


def test_no_lexicon_sees_validation_text_or_the_text_that_it_predicts(monkeypatch):
    exclusions = {}
    encoded_folds = []
    make_encoder = BatchEncoder.__init__

    def record_lexicons(text, folds, *options):
        [lexicon] = build_lexicons(text, folds, *options)
        exclusions[lexicon] = set(map(id, folds))
        return [lexicon]

    def record_encoder(self, tree, batch):
        if batch.fold and tree.lexicon in exclusions:
            encoded_folds.append((id(batch.fold), exclusions[tree.lexicon]))
        make_encoder(self, tree, batch)

    monkeypatch.setattr("harness.plugins._tree.examples.build_lexicons", record_lexicons)
    monkeypatch.setattr(BatchEncoder, "__init__", record_encoder)
    run_cell(*TREE)
    assert len({fold for fold, _ in encoded_folds}) == 20
    assert all(fold in excluded for fold, excluded in encoded_folds)
    assert len(set.intersection(*exclusions.values())) == 2  # the validation folds


def test_earlier_documents_do_not_change_a_prediction():
    language_model = fit_model(
        *TREE, TREE_VIEWS, "corpus.unit=word", "views.triggers.max_rare_frequency=0.05"
    )
    document = make_prose(200, 1)
    expected = language_model.log_probs(document)
    joined = language_model.log_probs(
        language_model.vocabulary.encode([make_prose(300, 2), document])
    )
    assert joined[-len(expected) :] == pytest.approx(expected, abs=FLOAT32_TOLERANCE)


def test_saved_model_scores_generates_and_explains(run_cli):
    run_cell(*TREE, TREE_VIEWS, "corpus.unit=word", "tree.epochs=10", out="out")
    language_model = LanguageModel.load("out")
    assert language_model.decode(generate(language_model, "Why? No", 1, temperature=0)) == "one"
    explanation = explain_prediction(language_model, "Why? No", token="cat")
    probability = math.prod(step["probability"] for step in explanation["path"])
    cat_id = language_model.vocabulary.ids["cat"]
    assert probability == pytest.approx(language_model.next_distribution("Why? No")[cat_id])
    assert explanation["path"][-1]["chosen"] == ["cat"]
    assert all(step["sources"] for step in explanation["path"])
    assert "path to 'one'" in run_cli("explain", "out", "Why? No").stdout
    assert json.loads(run_cli("explain", "out", "No", "--json").stdout)["token"] == "one"


def test_views_and_pools_can_be_ablated():
    overrides = [*TREE, "model.views=triggers", "model.features=[]"]
    rows = ablate("small.toml", overrides, ["triggers.rare", "word_classes"], seeds=2)["rows"]
    assert {row["name"]: row["change"] for row in rows} == {
        "triggers.rare": "left out",
        "word_classes": "added",
    }


def test_pool_that_looks_ahead_is_refused():
    source = "import numpy as np, harness\n@harness.plugin('view')\ndef view(text): return "
    write_file(
        "plugins/mine.py",
        source + "harness.Pool(text.tokens, np.roll(text.tokens, -1) > 9, 2, [2])",
    )
    with pytest.raises(HarnessError, match=r"mine\.py.*looks ahead"):
        run_cell(*TREE, "model.views=mine")


@pytest.mark.parametrize("view", ["word_classes", pool, "topic", "match"])
def test_other_gates_refuse_classes_and_pools(view):
    with pytest.raises(HarnessError, match=r'needs model\.gate = "tree"'):
        harness.run({"corpus": {"path": "corpus.txt"}, "model": {"views": [view]}}, MLP)


def test_vocabulary_of_one_token_is_certain():
    write_file("corpus.txt", "a" * 500)
    assert run_cell(*TREE, "corpus.vocabulary=closed")["heldout"]["gate"]["ppl"] == 1


def test_adaptive_views_may_be_disabled_but_must_exist():
    overrides = [*TREE, "model.adaptive=true"]
    run_cell(*overrides, "tree.adaptive_views=skips", out="out")
    assert len(LanguageModel.load("out").log_probs("The")) == 3
    with pytest.raises(HarnessError, match=r"unknown view 'skips\.9'"):
        run_cell(*overrides, "tree.adaptive_views=skips.9")


def test_new_kind_of_source_is_one_file():
    """At depth 0, only the source sees the previous token, which determines the next."""
    source = """
        import numpy as np
        from harness import plugin

        @plugin("tree_source")
        def list_sources(context):
            class Parity:
                name = "parity"
                width = 1
                is_sequential = False

                def encode(self, positions, tile, inputs):
                    batch = context.batch
                    parities = batch.text.tokens[batch.positions[positions] - 1] % 2
                    inputs[:, 0] = 20 * np.repeat(parities, np.diff(tile.offsets))

            return [Parity()]
    """
    write_file("plugins/parity.py", source)
    write_file("corpus.txt", "ab" * 1_500)
    text = "ab" * 10
    write_file("heldout.txt", text)
    overrides = [*TREE, "tree.epochs=10", TWO_FILES, "model.depth=0"]
    fit_model(*overrides, "tree.sources=parity").save("model.bin")
    with_source = LanguageModel.load("model.bin").log_probs(text).mean()
    assert with_source > fit_model(*overrides).log_probs(text).mean() + 0.1
