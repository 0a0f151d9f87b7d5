from collections import Counter

from shardcheck_generators.forecast import forecast
from shardcheck_oracles import coverage
from support import generated


def test_a_forecast_names_most_of_what_a_case_turns_out_to_cover(backend):
    foreseen = []
    for case in generated(25, ["programs", "collectives"]):
        met = coverage.features(coverage.uses(case), backend.first.judged(case).witnesses)
        compiled = met - coverage.features(coverage.uses(case), ())
        foreseen += [forecast(case).chances.get(feature, 0) > 0 for feature in compiled]
    assert sum(foreseen) > 0.75 * len(foreseen) > 50


def test_cpu_agrees_with_the_oracle_on_training_steps(backend):
    cases = generated(40, ["training"], seed=1)
    verdicts = Counter(backend.first.judged(case).verdict for case in cases)
    assert verdicts["pass"] >= 36
    assert not verdicts["mismatch"]
