//! Tables, drawings and traces.

mod rig;

use tensorite_base::{DType::F32, Limits, Op, Result, StreamOptions};
use tensorite_graph::Graph;
use tensorite_runtime::{Profile, RunInfo};

/// A layer on each device, and a state that takes the first one's result. `b` lacks the softmax.
fn two_layers(input: &str) -> Result<RunInfo> {
    let (mut session, faulty) = rig::session(&StreamOptions::default())?;
    faulty.iter().for_each(|device| device.fuse());
    faulty[1].refuse(|instruction| instruction.op == Op::Softmax);
    let graph = Graph::new();
    let x = graph.input(input, F32, &[2, 4])?;
    let hidden = x.rms_norm(1e-5)?.linear(graph.input("w@a", F32, &[3, 4])?)?.silu()?;
    let state = graph.state("state", F32, &[2, 3])?;
    state.assign(state.read()?.add(hidden)?.max(0)?.broadcast(&[2, 3])?)?;
    let y = hidden.linear(graph.input("w@b", F32, &[5, 3])?)?.add(graph.constant(&[5], &[1.0, 2.0, 3.0, 4.0, 5.0])?)?;
    graph.output("y@b", y.softmax()?)?;
    Ok(rig::bound(&mut session, &graph, |_, _| 0.0)?.info().clone())
}

#[test]
fn a_table_has_devices_copies_and_fused_steps() -> Result<()> {
    assert_eq!(two_layers("x")?.to_string(), TABLE);
    Ok(())
}

const TABLE: &str = r#"step  device  ops  does                                 gives       reads
  #0  a         3  rms_norm + matmul f32 [3, 4] + silu  f32 [2, 3]  "x", "w@a"
  #1  a         1  add                                  f32 [2, 3]  "state", #0
  #2  a         1  max                                  f32 [1, 3]  #1
  #3  a         1  copy                                 "state"     #2
  #4  a > b     -  24 bytes from a                                  #0
  #5  a > b     -  20 bytes from a                                  constant
  #6  b         2  matmul f32 [5, 3] + add              f32 [2, 5]  #4, "w@b", #5
  #7  b > a     -  40 bytes from b                                  #6
  #8  a         1  softmax                              f32 [2, 5]  #7
  #9  a > b     -  40 bytes from a                      "y@b"       #8

Ops: 9. Steps: 10, of which 2 fused and 4 between devices.
Bytes on a: inputs 100, states 24, outputs 0, working 56, staging 512.
Bytes on b: inputs 60, states 0, outputs 40, working 40, staging 768.
softmax of f32 [2, 5] runs on a, not on b: it was told to refuse softmax"#;

#[test]
fn a_drawing_follows_values_across_devices() -> Result<()> {
    let dot = two_layers("x")?.to_dot();
    let edges =
        dot.lines().filter(|line| line.contains(" -> ")).map(|line| line.split(['[', ';']).next().unwrap().trim());
    let expected = "p0 -> s0, p2 -> s0, p5 -> s1, s0 -> s1, s1 -> s2, s2 -> s3, s3 -> p5, s0 -> s4, p10 -> s5, \
                    s4 -> s6, p8 -> s6, s5 -> s6, s6 -> s7, s7 -> s8, s8 -> s9, s9 -> p12";
    assert_eq!(Vec::from_iter(edges).join(", "), expected, "{dot}");
    assert!(dot.contains(r##"s0 [label="#0 a\nrms_norm\nmatmul f32 [3, 4]\nsilu""##), "{dot}");
    assert_eq!(dot.matches("dashed").count(), 4, "{dot}");
    Ok(())
}

#[test]
fn what_every_layer_reads_is_drawn_beside_each() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", F32, &[2])?;
    let shared = x.exp()?;
    graph.output("y", (0..6).try_fold(shared, |y, _| y.add(x)?.mul(shared))?)?;
    let dot = rig::session(&StreamOptions::default())?.0.estimate(&graph, |_| None)?.to_dot();
    assert_eq!([r#"label="x\n"#, r##"label="#0","##].map(|node| dot.matches(node).count()), [7, 7], "{dot}");
    assert!(dot.contains("p0_11 -> s11;") && dot.contains("s0_12 -> s12 "), "{dot}");
    Ok(())
}

#[test]
fn names_stay_text() -> Result<()> {
    let (plain, odd) = (two_layers("x")?, two_layers("\"]; é\\N &lt; <b>\n\u{1b}[2J\\")?);
    let (table, dot) = (odd.to_string(), odd.to_dot());
    assert!(table.contains(r#""\"]; é\\N &lt; <b>\n\u{1b}[2J\\", "w@a""#), "{table}");
    assert!(dot.contains(r#"[label="\"]; é\\N &amp;lt; <b>\\n\\u{1b}[2J\\\nf32 [2, 4]", "#), "{dot}");
    assert_eq!(
        [table.lines().count(), dot.lines().count()],
        [plain.to_string(), plain.to_dot()].map(|text| text.lines().count())
    );
    Ok(())
}

#[test]
fn a_trace_puts_the_steps_of_several_sessions_on_one_clock() -> Result<()> {
    let mut options = StreamOptions::default();
    options.profile = true;
    let graph = Graph::new();
    graph.output("y", graph.input("x", F32, &[64])?.exp()?)?;
    let (mut profile, title) = (Profile::new(), "é \"title\" \\\n");
    assert_eq!(profile.to_string(), "No step was timed.");

    let mut older = rig::session(&options)?.0;
    std::thread::sleep(std::time::Duration::from_millis(20));
    let mut newer = rig::session(&options)?.0;
    for turn in 0..4 {
        let session = if turn % 2 == 0 { &mut newer } else { &mut older };
        let mut executable = rig::bound(session, &graph, |_, _| 0.0)?;
        session.run(&mut executable)?;
        profile.record(title, session);
    }
    let mut trace = Vec::new();
    profile.write_trace(&mut trace)?;
    let trace: serde_json::Value = serde_json::from_slice(&trace).unwrap();
    let [_, track, steps @ ..] = &trace["traceEvents"].as_array().unwrap()[..] else { panic!("{trace}") };
    assert!(track["args"]["name"] == title && steps.len() == 4, "{trace}");
    assert!(steps.is_sorted_by_key(|step| step["ts"].as_f64()), "{trace}");

    let last_row =
        |profile: &Profile| profile.to_string().lines().find(|line| line.ends_with("all steps")).map(String::from);
    profile.measure_limits(&mut older);
    assert!(last_row(&profile).unwrap().ends_with(" -  all steps"), "{profile}");
    let mut limits = Limits::default();
    limits.bytes_per_second = 1e9;
    [older, newer].iter().for_each(|session| profile.set_limits(session.device(), limits));
    assert!(last_row(&profile).unwrap().ends_with("%  all steps"), "{profile}");
    Ok(())
}
