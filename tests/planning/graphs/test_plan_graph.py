import armalloc as am
from tests.planning.graphs.arena import random_graph, run_plan


def test_random_graphs_run_intact_and_no_option_costs_memory():
    helped = 0
    for seed in range(300):
        graph = random_graph(seed)
        plain, inplace = am.plan_graph(graph), am.plan_graph(graph, inplace=True)
        run_plan(plain)
        run_plan(inplace)
        assert inplace.size <= plain.size == am.plan(graph.trace).size
        helped += inplace.size < plain.size
    assert helped > 50
