//! What users stored with release 0.1.0 opens. It wrote these files, from a model with random weights, so they are
//! never written again: the model by `convert`, and the others by [`TUNE`], once whole and once killed after step 541.

use crate::{Sandbox, json};

const TUNE: &str = "finetune model.gguf -f data.jsonl -o half --rank 2 -c 32 --steps 600 --lr 0.01 --json";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("model.gguf", include_bytes!("model.gguf"));
    sandbox.write("adapter.gguf", include_bytes!("adapter.gguf"));
    sandbox.write("half.checkpoint", include_bytes!("half.checkpoint"));
    sandbox.write("data.jsonl", include_bytes!("data.jsonl"));
    sandbox
}

#[test]
fn its_model_answers_as_its_adapter_has_learnt() {
    let sandbox = sandbox();
    for (question, reply) in [("x", "yes\n"), ("z", "no\n")] {
        let ask = format!("run model.gguf --lora adapter.gguf -p {question} --temp 0 -n 8");
        assert_eq!(sandbox.succeeds(&ask).stdout, reply);
    }
}

#[test]
fn its_checkpoint_goes_on_to_the_losses_that_it_reached() {
    let rows = Vec::from_iter(sandbox().succeeds(TUNE).stdout.lines().map(json));
    for (row, step, loss) in [(&rows[0], 542, 2.5352), (&rows[rows.len() - 1], 600, 1.9835)] {
        // Instruction sets round activations in their own ways.
        assert!(row["step"] == step && (row["loss"].as_f64().unwrap() / loss - 1.0).abs() < 0.01, "{row}");
    }
}
