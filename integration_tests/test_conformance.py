from langgraph.checkpoint.conformance import checkpointer_test, validate


async def test_all_81_conformance_tests_pass(open_memory):
    @checkpointer_test(name="SessionMemory")
    async def saver():
        yield open_memory().checkpointer

    results = (await validate(saver)).results.values()

    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81
