"""Whatever was evaluated before, a run gets what an uncached run gets."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from lighteval.models.abstract_model import ModelConfig
from lighteval.models.model_output import ModelResponse
from lighteval.tasks.prompt_manager import PromptManager

from tests.support.harness import Echo, doc, evaluate, task

# Few distinct rows, so that edits collide, repeat and undo each other.
rows = st.sampled_from(["a", "b", "c", "a "])
splits = st.sampled_from(["train", "validation", "test"])
places = st.integers(0, 5)


class Mirror(Echo):
    """Answers with everything that it was shown."""

    def respond(self, doc):
        prompt = PromptManager(system_prompt=self.config.system_prompt).prepare_prompt(doc)
        return ModelResponse(text=[repr([prompt, doc.generation_size, doc.stop_sequences])])


class History(RuleBasedStateMachine):
    @initialize(name=st.uuids())
    def start(self, name):
        self.store = f"store-{name}"
        self.data = {"train": ["a", "b"], "validation": ["a", "b", "a"], "test": ["b", "c"]}
        self.template, self.instruction, self.system_prompt = "{}", None, None
        self.options, self.selection = {}, {}

    @rule(split=splits, place=places, row=rows, replace=st.booleans())
    def edit_or_insert(self, split, place, row, replace):
        self.data[split][place : place + replace] = [row]

    @rule(split=splits, place=places)
    def delete(self, split, place):
        if len(self.data[split]) > 1:
            del self.data[split][place % len(self.data[split])]

    @rule(split=splits, rng=st.randoms())
    def reorder(self, split, rng):
        rng.shuffle(self.data[split])

    @rule(max_samples=st.none() | st.integers(1, 6), shots=st.integers(0, 2))
    def resample(self, max_samples, shots):
        self.selection = {"max_samples": max_samples, "shots": shots}

    @rule(field=st.sampled_from(["template", "instruction", "system_prompt"]), text=rows)
    def change_prompt(self, field, text):
        setattr(self, field, text + "{}")

    @rule(size=st.integers(1, 2), stop=st.lists(rows, max_size=1))
    def change_generation(self, size, stop):
        self.options = {"generation_size": size, "stop_sequence": stop}

    @invariant()
    def every_doc_gets_its_own_answer(self):
        template, instruction = self.template, self.instruction

        def prompt(row, task_name):
            return doc(template.format(row["q"]), choices=[row["q"]], instruction=instruction)

        model = Mirror(ModelConfig(model_name="m", system_prompt=self.system_prompt))
        config = task(self.data, prompt_function=prompt, **self.options)
        outcome = evaluate(model, config, store=self.store, **self.selection)
        assert outcome.answers == [
            (d.doc.query, model.respond(d.doc).text) for d in outcome.details
        ]
        assert len(outcome.details) == outcome.report["requests"]
        again = evaluate(model, config, store=self.store, replay=True, **self.selection)
        assert again.answers == outcome.answers


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=8, stateful_step_count=12)
