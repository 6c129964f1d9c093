"""Beam search as a loop of standard operators, which keeps and ranks hypotheses as `generate()` does."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from workbench.optimizations.onnx.decoder import Decoder, State
from workbench.optimizations.onnx.graph import FLOAT, Size, Value
from workbench.optimizations.onnx.logits_processors import LogitsProcessors
from workbench.runtime.search.processors import as_list

UNSET = -1e9  # the score of a place that holds no hypothesis
_LOWEST = np.finfo(np.float32).min / 2  # two of them still add up to a number
# From scores (batch, beams, vocabulary) and their history to each beam's best scores and tokens, by way of `best`.
Choose = Callable[[Value, Value, Callable[[Value], list[Value]]], list[Value]]


def _top_k(scores: Value, count: Value) -> list[Value]:
    """The best scores and their indices.

    CUDA pads each row with the lowest float32. That would outrank a banned token's -inf, and give an index that is out
    of range, so banned tokens are raised above it.
    """
    g = scores.graph
    return g.TopK(g.Max(scores, _LOWEST), count, outputs=2)


@dataclass(frozen=True)
class BeamSearch:
    decoder: Decoder
    processors: LogitsProcessors
    beams: Size
    length_penalty: Value  # (1,)
    pad: int
    choose: Choose | None = None  # a family's own rules

    def run(self, fed: State, memory: State, first_mask: Value | None) -> tuple[Value, Value]:
        """The finished hypotheses, best first: (batch, beams, max_length) tokens and (batch, beams) scores.

        The inner loop steps until some input is done. The outer one then sets its result aside and drops it from the
        batch, so that no work is spent on finished inputs.
        """
        g, prompt = self.decoder.g, fed["tokens"]
        batch, beams = prompt.size(0), self.beams.for_shapes()
        blank = g.constant(self.pad).expand(batch, beams, self.processors.max_length.for_shapes())
        unset = g.constant(UNSET).expand(batch, beams)
        searching = {
            **fed,
            "history": prompt.unsqueeze(1),  # one beam at first, so that the prompt is computed once
            "totals": g.constant(0.0).expand(batch, 1),
            "finished": blank,
            "finished_scores": unset,
            "open": g.constant(True).expand(batch, 1),
            **({"first_mask": first_mask} if first_mask else {}),
        }

        def until_one_ends(outer: State) -> tuple[Value, State]:
            def step(state: State) -> tuple[Value, State]:
                following = self._step(state, {name: outer[name] for name in memory})
                return ~(~following["open"]).any(0), following

            state = g.loop({name: outer[name] for name in searching}, step)
            left = g.NonZero(state["open"].reshape(-1)).reshape(-1)
            state |= {name: outer[name] for name in ("rows", *memory)}
            places = outer["rows"].unsqueeze(1)
            return left.size(0) > 0, {
                **{name: value if name == "first_mask" else g.Gather(value, left) for name, value in state.items()},
                "results": g.ScatterND(outer["results"], places, state["finished"]),
                "scores": g.ScatterND(outer["scores"], places, state["finished_scores"]),
            }

        start = {**searching, **memory, "rows": g.count_to(batch), "results": blank, "scores": unset}
        end = g.loop(start, until_one_ends)
        return end["results"], end["scores"]

    def _step(self, state: State, memory: State) -> State:
        g, settings, history = self.decoder.g, self.processors.settings, state["history"]
        ends, live, length = as_list(settings.get("eos_token_id")), history.size(1), history.size(2) + 1
        beams, max_length = self.beams.for_shapes(), self.processors.max_length
        logits, cache = self.decoder.run(state, memory, live)
        scores = self.processors.apply(logits, history, state.get("first_mask"), memory.get("padding"))

        # Enough candidates that a full set of beams goes on, even if every beam also offers every end token.
        wanted = beams * max(2, 1 + len(ends))
        each = g.Min(wanted, self.decoder.vocabulary)

        def best(scores: Value) -> list[Value]:
            return _top_k(g.LogSoftmax(scores) if settings.get("renormalize_logits") else scores, each)

        offered, offered_tokens = self.choose(scores, history, best) if self.choose else best(scores)
        count = g.Min(wanted, each * live)
        totals, chosen = _top_k((offered + state["totals"].unsqueeze(2)).reshape(0, -1), count)
        parents, tokens = chosen // each.on_device(), g.GatherElements(offered_tokens.reshape(0, -1), chosen, axis=1)
        candidates = g.Concat(history.pick(parents), tokens.unsqueeze(2), axis=2)  # (batch, count, length)

        at_limit = length.on_device() >= max_length.value
        ending = at_limit.expand(g.Shape(tokens))
        for end in ends:
            ending |= tokens.equals(end)
        running_totals, running = _top_k(g.Where(ending, totals + UNSET, totals), beams)

        # Only a candidate among the best `beams` may finish.
        divisor = g.Pow((length.on_device() - self.processors.prompt_length).to(FLOAT), self.length_penalty)
        finishing = ending & (g.count_to(count) < self.beams.value) & (totals > UNSET / 2)
        pool = g.Concat(state["finished_scores"], g.Where(finishing, totals / divisor, UNSET), axis=1)
        finished_scores, ranks = _top_k(pool, beams)
        padded = candidates.extended(self.pad, after=max_length.for_shapes() - length)

        hopeful = self._can_improve(running_totals.part(1, 0, 1), finished_scores.part(1, -1), divisor)
        parents, tokens = (g.GatherElements(value, running, axis=1) for value in (parents, tokens))
        return {
            **cache,
            **self.decoder.follow(state, live, parents, tokens),
            "history": candidates.pick(running),
            "totals": running_totals,
            "finished": g.Concat(state["finished"], padded, axis=1).pick(ranks),
            "finished_scores": finished_scores,
            "open": state["open"] & hopeful & ~at_limit,  # CUDA would copy a state that no step reads to the host
            "first_mask": g.constant(np.zeros((1, 1, 1))),
        }

    def _can_improve(self, best_running: Value, worst_finished: Value, divisor: Value) -> Value:
        g, processors, early = self.decoder.g, self.processors, self.processors.settings["early_stopping"]
        if early == "never":  # a positive penalty favours the longest sequence that is allowed
            longest = g.Pow((processors.max_length.value - processors.prompt_length).to(FLOAT), self.length_penalty)
            divisor = g.Max(divisor, g.Where(self.length_penalty > 0.0, longest, 0.0))
        has_room = worst_finished <= UNSET
        hopeful = best_running / divisor > worst_finished
        return hopeful & (has_room if early is True else has_room | ~processors.greedy)
