.PHONY: test-tpu

# Full-size models through the audit and the TPU compiler.
test-tpu: install
	$(BIN)/pytest acceptance/test_tpu.py
