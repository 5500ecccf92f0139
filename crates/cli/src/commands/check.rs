//! `tensorite check`: the conformance suite on a device.

use crate::{Usage, compute::ComputeArgs, progress::Bar};
use anyhow::{Result, ensure};
use serde_json::json;
use std::{
    collections::BTreeMap,
    io::{self, Write},
};
use tensorite_conformance::{Options, Outcome, Summary};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Only the cases of this op, such as matmul, or of the group fusion, buffer or stream
    #[arg(long, value_name = "NAME")]
    op: Option<String>,

    /// Only a sample of the cases, which takes seconds
    #[arg(long)]
    quick: bool,

    /// Print a line of JSON for each case that did not pass, and then the totals
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    compute: ComputeArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    ensure!(args.compute.profile.is_none(), Usage("check times nothing, so it takes no --profile".into()));
    let device = args.compute.device()?;
    let mut options = Options::default();
    (options.op, options.quick, options.threads) = (args.op, args.quick, args.compute.threads);

    // The bar would tear lines that were printed beside it, so they wait for the end.
    let (mut bar, mut done, mut lines) = (None, 0, Vec::new());
    let mut by_op = BTreeMap::<_, Summary>::new();
    let totals = tensorite_conformance::run(device.raw(), &options, |case| {
        done += 1;
        bar.get_or_insert_with(|| Bar::count(format_args!("checking {}", device.name()))).set(done, case.total as u64);
        by_op.entry(case.op).or_default().count(&case.outcome);
        let (outcome, reason) = match &case.outcome {
            Outcome::Failed(reason) => ("failed", reason),
            Outcome::Unsupported(reason) => ("unsupported", reason),
            _ => return,
        };
        lines.push(match args.json {
            true => json!({"case": case.name, "op": case.op, "outcome": outcome, "reason": reason}).to_string(),
            false => format!("{outcome}: {}: {reason}", case.name),
        });
    })?;
    drop(bar);

    let Summary { passed, failed, unsupported, .. } = totals;
    if args.json {
        lines.push(json!({"passed": passed, "failed": failed, "unsupported": unsupported}).to_string());
    } else {
        let row = |name: &str, Summary { passed, failed, unsupported, .. }| {
            format!("{name:<14} {passed:>5} passed, {failed} failed, {unsupported} unsupported")
        };
        lines.extend(by_op.into_iter().chain([("total", totals)]).map(|(name, summary)| row(name, summary)));
    }
    conclude(io::stdout(), &lines, totals, device.name())
}

/// Prints the report, and fails if a case did. A closed pipe must not hide that.
fn conclude(mut out: impl Write, lines: &[String], totals: Summary, device: &str) -> Result<()> {
    let printed = writeln!(out, "{}", lines.join("\n"));
    let Summary { passed, failed, unsupported, .. } = totals;
    ensure!(failed == 0, "{failed} of {} cases failed on {device}", passed + failed + unsupported);
    Ok(printed?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No built-in device fails a case, so this cannot be tested from outside.
    #[test]
    fn only_a_failed_case_exits_with_1_whoever_listens() {
        for (outcome, status) in [(Outcome::Failed("wrong".into()), 1), (Outcome::Unsupported("absent".into()), 0)] {
            let mut totals = Summary::default();
            totals.count(&outcome);
            let (_, closed) = io::pipe().unwrap();
            assert_eq!(crate::exit_status(conclude(closed, &[], totals, "faulty")), status);
            assert_eq!(crate::exit_status(conclude(io::sink(), &[], totals, "faulty")), status);
        }
    }
}
