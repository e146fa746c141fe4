"""Works out which model is answering, from its config, files, tensors and source."""
