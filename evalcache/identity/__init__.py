"""Works out which model is answering, so that a stored answer is served only for that model.

A fact is *keyed* if it goes into the model's identity, where any change to it causes a cache miss.

For any model:

- `config` decides which settings are keyed, and builds the identity. `values` tells a setting
  from other objects, and `runtime` finds the versions and the hardware.
- `secrets` keeps credentials out of keys, `readable` out of the store, and `commands` out of a
  recorded command line. `wording` says in words what the digests in an identity stand for.

For a model that runs in this process:

- `weights` identifies a checkpoint without loading it, with the digests of `files`. `checkpoints`
  adds what a pack needs, and `mapped` notices a checkpoint that is overwritten during a run.
- `attributes` reads a loaded model's settings, and `memory` hashes its tensors and tokenizer.
- `source` hashes the model's code, and `patches` finds code that was replaced at run time.

For a model behind a URL:

- `servers` sends a server evalcache's own requests, and `hosted` knows the providers' APIs.
- `observation` gathers the evidence about a server: what it reports (`disclosures`), its process
  (`listeners`), its flags (`server_options`) and the files that it loaded (`server_files`).
- `probe` compares a server's log-probabilities with earlier ones.
- `served` holds the result, in the form in which it goes into an identity.
"""
