from dataclasses import replace

from simulator import COPYING, CPU, NOISE, Simulation


def test_a_tree_that_is_free_to_draft_still_shrinks_when_it_is_no_longer_used():
    simulation = Simulation(replace(CPU, draft_share=0.0001), 1).run(COPYING, 4)
    grown = simulation.band.draft_tokens
    assert 2 * simulation.run(NOISE, 12).band.draft_tokens <= grown
