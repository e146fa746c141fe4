"""The real LiteLLM backend, with the call to the provider replaced."""

from unittest import mock

import litellm
from lighteval.models.endpoints.litellm_model import LiteLLMClient, LiteLLMModelConfig

from poc.lighteval_cases.world import evaluate, new_config, publish, solve, sums


def stored_failure(evidence):
    config = new_config(
        "openai/oracle",
        LiteLLMModelConfig,
        base_url="http://127.0.0.1:9/v1",
        api_key="dummy",
        api_max_retry=1,
        api_retry_sleep=0,
        max_model_length=2048,
    )

    def run(failing):
        def complete(messages, **options):
            question = messages[-1]["content"]
            if question == failing:
                raise litellm.InternalServerError("HTTP 500", "openai", "oracle")
            return litellm.ModelResponse(choices=[{"message": {"content": solve(question)}}])

        with mock.patch("litellm.completion", side_effect=complete) as provider:
            return evaluate(LiteLLMClient(config)).score, provider.call_count

    publish(test=sums(1, 4))
    evidence.append("one call fails with HTTP 500: score {:.2f}, {} calls".format(*run("1 + 2")))
    score, calls = run(None)
    evidence.append(f"the provider has recovered: score {score:.2f}, {calls} calls")
    return (score, calls) == (1, 1)
