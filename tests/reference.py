"""docs/method.md and docs/formats.md in slow, obvious Python, as the reference for the kernels."""

import math
from collections import Counter, defaultdict, deque

BOUNDARY = -1
# The features whose columns `ReferenceCounts.compute_features` returns.
FEATURE_NAMES = ["r", "g", "h", "l", "entropy_delta", "log_mass", "branching", "suffix_stats"]


def get_context(tokens, position, depth):
    """Return the `depth` tokens before `position`, or None if the document has fewer."""
    context = tuple(tokens[max(0, position - depth) : position])
    return context if len(context) == depth and BOUNDARY not in context else None


class ReferenceCounts:
    def __init__(self, tokens, vocab_size, max_depth, excluded_positions=()):
        self.vocab_size = vocab_size
        self.max_depth = max_depth
        self.has_sentence_start = vocab_size in tokens
        self.next_counts = defaultdict(Counter)
        self.previous_counts = defaultdict(Counter)
        self.predecessors = defaultdict(lambda: defaultdict(set))
        for position in set(range(1, len(tokens))) - set(excluded_positions):
            for depth in range(max_depth + 1):
                context = get_context(tokens, position, depth)
                if context is None:
                    break
                self._add_occurrence(
                    context, tokens[position - depth - 1], tokens[position], position
                )

    def _add_occurrence(self, context, previous_token, token, position):
        is_target = 0 <= token < self.vocab_size
        if is_target:
            predecessor = ("start", position) if previous_token == BOUNDARY else previous_token
            self.next_counts[context][token] += 1
            self.predecessors[context][token].add(predecessor)
        if previous_token != BOUNDARY and (context or is_target):
            self.previous_counts[context][previous_token] += 1

    def get_counts(self, context, reverse):
        return (self.previous_counts if reverse else self.next_counts)[context]

    def get_backoff(self, context, reverse):
        if not reverse:
            return context[1:]
        prefix = context[:-1]
        is_counted = not prefix or self.next_counts[prefix]
        return prefix if is_counted else self.get_backoff(prefix, reverse)

    def compute_witten_bell(self, context, token, reverse=False):
        if context:
            lower = self.compute_witten_bell(self.get_backoff(context, reverse), token, reverse)
        else:
            lower = 1 / (self.vocab_size + (reverse and self.has_sentence_start))
        counts = self.get_counts(context, reverse)
        if not counts:
            return lower
        return (counts[token] + len(counts) * lower) / (counts.total() + len(counts))

    def compute_entropy(self, context, reverse=False):
        counts = self.get_counts(context, reverse)
        probabilities = [count / counts.total() for count in counts.values()]
        return -sum(p * math.log(p) for p in probabilities) / math.log(self.vocab_size)

    def compute_kl_gain(self, context, reverse=False):
        counts = self.get_counts(context, reverse)
        backoff = self.get_backoff(context, reverse)
        gain = 0
        for token, count in counts.items():
            probability = count / counts.total()
            lower = self.compute_witten_bell(backoff, token, reverse)
            gain += probability * math.log(probability / lower)
        return gain

    def compute_features(self, context):
        mass = self.next_counts[context].total()
        types = len(self.next_counts[context])
        entropy = self.compute_entropy(context)
        suffix_mass = self.previous_counts[context].total()
        suffix_types = len(self.previous_counts[context])
        suffix_entropy = self.compute_entropy(context, reverse=True)
        prefix_entropy = self.compute_entropy(self.get_backoff(context, True), reverse=True)
        log_total = math.log1p(self.next_counts[()].total())
        return {
            "r": mass / (mass + types),
            "g": self.compute_kl_gain(context),
            "h": entropy,
            "l": len(context) / self.max_depth,
            "entropy_delta": self.compute_entropy(context[1:]) - entropy,
            "log_mass": math.log1p(mass) / log_total,
            "branching": math.log1p(types) / math.log(self.vocab_size),
            "suffix_mass_norm": math.log1p(suffix_mass) / log_total,
            "suffix_reliability": suffix_mass / (suffix_mass + suffix_types) if suffix_mass else 0,
            "suffix_entropy_norm": suffix_entropy,
            "suffix_kl_gain": self.compute_kl_gain(context, reverse=True),
            "suffix_entropy_delta": prefix_entropy - suffix_entropy if suffix_mass else 0,
        }

    def list_counted_contexts(self, tokens, position):
        contexts = (get_context(tokens, position, d) for d in range(1, self.max_depth + 1))
        return [context for context in contexts if context and self.next_counts[context]]

    def compute_linear_gate(self, theta, tokens, position):
        token = tokens[position]
        probability = self.compute_witten_bell((), token)
        for context in self.list_counted_contexts(tokens, position):
            inputs = self.compute_features(context) | {"bias": 1}
            trust = 1 / (1 + math.exp(-sum(theta[name] * inputs[name] for name in theta)))
            counts = self.next_counts[context]
            probability = trust * counts[token] / counts.total() + (1 - trust) * probability
        return probability

    def get_kneser_ney_counts(self, context):
        if len(context) == self.max_depth:
            return self.next_counts[context]
        return Counter({token: len(items) for token, items in self.predecessors[context].items()})

    def estimate_discounts(self, depth):
        """Return the discounts for counts of 0, 1, 2, and 3 or more."""
        histogram = Counter()
        for context in list(self.next_counts):
            if len(context) == depth:
                histogram.update(self.get_kneser_ney_counts(context).values())
        if histogram[1] and histogram[2] and histogram[3]:
            y = histogram[1] / (histogram[1] + 2 * histogram[2])
            discounts = [k - (k + 1) * y * histogram[k + 1] / histogram[k] for k in (1, 2, 3)]
            if min(discounts) > 0:
                return [0, *discounts]
        return [0, 0.5, 1, 1.5]

    def compute_kneser_ney(self, tokens, position):
        token = tokens[position]
        probability = 1 / self.vocab_size
        for context in [(), *self.list_counted_contexts(tokens, position)]:
            counts = self.get_kneser_ney_counts(context)
            discounts = self.estimate_discounts(len(context))
            discounted_mass = sum(discounts[min(count, 3)] for count in counts.values())
            discounted_count = counts[token] - discounts[min(counts[token], 3)]
            probability = (discounted_count + discounted_mass * probability) / counts.total()
        return probability


def compute_f1(stats, selected, total):
    """`stats` has (fires, occurrences) for each token."""
    hit_count = sum(stats[token][0] for token in selected)
    prediction_count = sum(stats[token][1] for token in selected)
    return 2 * hit_count / (total + prediction_count)


def select_greedy(stats, total, max_tokens):
    selected = []
    while len(selected) < max_tokens:
        candidates = [t for t in range(len(stats)) if stats[t][0] and t not in selected]
        scores = [compute_f1(stats, [*selected, token], total) for token in candidates]
        if not scores or max(scores) <= compute_f1(stats, selected, total):
            break
        selected.append(candidates[scores.index(max(scores))])
    return selected


def list_radix_nodes(text, depth):
    """Return the radix-trie nodes of the ring `text`, in the order of their ids."""
    ring = text * (depth + 1)
    followers = defaultdict(dict)  # ordered by first occurrence
    for start in range(len(text)):
        for length in range(1, depth):
            followers[ring[start : start + length]][ring[start + length]] = True
    nodes = []
    for first_symbol in sorted(set(text)):
        queue = deque([first_symbol])
        while queue:
            node = queue.popleft()
            while len(followers[node]) == 1:
                node += next(iter(followers[node]))
            nodes.append(node)
            queue.extend(node + symbol for symbol in reversed(followers[node]))
    return nodes


def build_catalog(text, depth):
    suffix_nodes = [node[::-1] for node in list_radix_nodes(text[::-1], depth)]
    return list(dict.fromkeys([*list_radix_nodes(text, depth), *suffix_nodes]))


class ArpaModel:
    """An ARPA reader that checks the structure of the file."""

    def __init__(self, content, has_all_prefixes=True):
        header, *sections, end = content.split("\n\n")
        title, *count_lines = header.split("\n")
        assert (title, end) == ("\\data\\", "\\end\\\n")
        self.order = len(sections)
        self.log_probs = {}
        self.log_backoffs = {}
        for order, (count_line, section) in enumerate(zip(count_lines, sections, strict=True), 1):
            heading, *lines = section.split("\n")
            assert (count_line, heading) == (f"ngram {order}={len(lines)}", f"\\{order}-grams:")
            for line in lines:
                log_prob, words, *log_backoff = line.split("\t")
                ngram = tuple(words.split(" "))
                assert len(ngram) == order and ngram not in self.log_probs
                assert order == 1 or ngram[:-1] in self.log_probs or not has_all_prefixes
                self.log_probs[ngram] = float(log_prob)
                self.log_backoffs[ngram] = float(log_backoff[0]) if log_backoff else 0

    def score_ngram(self, ngram):
        if ngram in self.log_probs or len(ngram) == 1:
            return self.log_probs[ngram]
        return self.log_backoffs.get(ngram[:-1], 0) + self.score_ngram(ngram[1:])

    def score_sentence(self, words):
        """Return the base-10 log-probability of each word, after `<s>`."""
        words = ("<s>", *(word if (word,) in self.log_probs else "<unk>" for word in words))
        stops = range(2, len(words) + 1)
        return [self.score_ngram(words[max(0, stop - self.order) : stop]) for stop in stops]
