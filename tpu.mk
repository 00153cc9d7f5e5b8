.PHONY: test-tpu training-paths

# Full-size models through the audit and the TPU compiler.
test-tpu: install
	$(BIN)/pytest acceptance/test_tpu.py

training-paths: install
	$(BIN)/python acceptance/training_paths.py
