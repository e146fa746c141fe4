"""The real LiteLLM backend, against a server on loopback."""

from lighteval.models.endpoints.litellm_model import LiteLLMClient, LiteLLMModelConfig

from poc.lighteval_cases.world import evaluate, new_config, publish, solve, sums
from poc.server import serving


def stored_failure(evidence):
    failing, asked = {"1 + 2"}, set()

    def answer(question):
        asked.add(question)
        return 500 if question in failing else solve(question)

    def run():
        asked.clear()
        return evaluate(LiteLLMClient(config)).score, len(asked)

    publish(test=sums(1, 4))
    with serving(answer) as url:
        retries = {"api_max_retry": 1, "api_retry_sleep": 0}
        where = {"base_url": url, "api_key": "dummy", "max_model_length": 2048}
        config = new_config("openai/oracle", LiteLLMModelConfig, **where, **retries)
        evidence.append("one call fails with HTTP 500: score {:.2f}, {} calls".format(*run()))
        failing.clear()
        score, calls = run()
    evidence.append(f"the provider has recovered: score {score:.2f}, {calls} calls")
    return (score, calls) == (1, 1)
