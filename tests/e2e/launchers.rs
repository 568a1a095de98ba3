//! Jobs that `torchrun` or SLURM start.

use std::collections::HashMap;
use std::net::TcpListener;
use std::process::Command;

use proptest::prelude::*;
use sconce_plugin::launcher::Placement;

use crate::lab::{Lab, Output, Running, assert_has, built, expand, kill, properties};
use crate::resume::cue;
use crate::training::SGD;

fn placement(variables: &str) -> sconce::Result<Option<Placement>> {
    let variables: HashMap<_, _> =
        variables.split_whitespace().filter_map(|pair| pair.split_once('=')).collect();
    Placement::from_variables(&|name| variables.get(name).map(|value| value.to_string()))
}

const STEP: &str = "SLURM_JOB_ID=77 SLURM_NTASKS=99 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x3),1";

#[test]
fn slurms_variables_give_a_task_its_place() {
    let task = format!(
        "{STEP} SLURM_STEP_NODELIST=rack[1-2]n[08-09,11],login SLURM_PROCID=5 SLURM_NODEID=2 SLURM_LOCALID=1"
    );
    let place = |more: &str| placement(&format!("{task} {more}")).unwrap().unwrap();
    let found = place("");
    assert_eq!(
        (found.rank, found.size, found.local_rank, found.local_size, found.host.as_str()),
        (5, 7, 1, 2, "rack1n08")
    );
    assert_eq!(place("SLURM_PROCID=6 SLURM_NODEID=3 SLURM_LOCALID=0").local_size, 1);
    assert_eq!((place("MASTER_ADDR=head").host.as_str(), place("MASTER_PORT=4000").port), ("head", 4000));
    // The tasks of an array, and the steps of one job, may share a node.
    assert!(place("SLURM_JOB_ID=78").port != found.port && place("SLURM_STEP_ID=1").port != found.port);
    assert_eq!(place("RANK=1 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1").size, 2);

    assert_eq!(
        placement("SLURM_JOB_ID=77 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0").unwrap(),
        None
    );
    assert_eq!(placement(&format!("{task} SLURM_STEP_NUM_TASKS=1")).unwrap(), None);
    assert_has(
        placement(&format!("{task} SLURM_NODEID=4")).unwrap_err().message(),
        &["SLURM_STEP_TASKS_PER_NODE"],
    );
    assert_has(placement("RANK=0 WORLD_SIZE=2").unwrap_err().message(), &["MASTER_ADDR"]);
}

proptest! {
    #![proptest_config(properties(2048))]

    #[test]
    fn any_list_of_nodes_or_tasks_is_read_or_refused(nodes in "[a1,é\\[\\]-]{1,9}", tasks in "[0129,(x)]{1,9}") {
        let lists = format!("SLURM_STEP_NODELIST={nodes} SLURM_STEP_TASKS_PER_NODE={tasks}");
        match placement(&format!("{STEP} {lists} SLURM_PROCID=0 SLURM_NODEID=1 SLURM_LOCALID=0")) {
            Ok(place) => prop_assert!(place.is_some_and(|place| !place.host.is_empty() && (1..=7).contains(&place.local_size))),
            Err(error) => prop_assert!(error.is_input()),
        }
    }
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Two tasks, on one node or on two, as `srun` would start them.
fn srun(lab: &Lab, nodes: usize, options: [&str; 2]) -> [Output; 2] {
    let port = free_port();
    let task = |rank: usize| {
        let (node, local, tasks) = if nodes == 1 { (0, rank, "2") } else { (rank, 0, "1(x2)") };
        let variables = format!(
            "{STEP} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE={tasks} SLURM_STEP_NODELIST=127.0.0.[1-2] \
             SLURM_PROCID={rank} SLURM_NODEID={node} SLURM_LOCALID={local} MASTER_PORT={port}"
        );
        let mut command = lab.fit_command("run", &format!("--overwrite {}", options[rank]));
        command.envs(variables.split_whitespace().filter_map(|pair| pair.split_once('=')));
        Running::start(command)
    };
    [0, 1].map(task).map(Running::finish)
}

#[test]
fn slurms_tasks_make_one_job_with_one_voice() {
    let lab = Lab::new();
    lab.fit("local", "accelerator.devices=2").succeeds();
    for (nodes, backend) in [(1, "over shared-memory"), (2, "over gloo")] {
        let [first, second] = srun(&lab, nodes, ["-v", ""]);
        assert_eq!(first.succeeds().says(&[backend]).json()["world_size"], 2);
        let second = second.succeeds();
        assert_eq!(second.stdout + &second.stderr, "");
        assert_eq!(lab.weights("run"), lab.weights("local"));
    }
}

#[test]
fn ranks_whose_config_or_data_differ_are_refused_at_the_start() {
    let lab = Lab::new();
    lab.write("other.csv", lab.read("digits.csv").replacen("\n0,0,5,", "\n0,0,6,", 1));
    for (change, words) in [
        ("optimizer.lr=0.5", "`optimizer.lr` is 0.001 on rank 0, and 0.5 on rank 1"),
        ("data.path=other.csv", "the checksum of the data"),
    ] {
        let [first, second] = srun(&lab, 2, ["", change]);
        first.fails(2, &["the ranks disagree", words]);
        assert_eq!(second.exits(2).stderr, "");
        assert!(!lab.path("run").exists());
    }
}

#[test]
fn under_a_launcher_the_rank_that_is_left_names_the_one_that_died() {
    let lab = Lab::new();
    for (nodes, dead) in [(1, 1), (2, 1), (1, 0), (2, 0)] {
        let options = format!("{SGD} optimizer.on_rank={dead} optimizer.signal_at=[45,9]");
        let left = srun(&lab, nodes, [&options; 2]).into_iter().nth(1 - dead).unwrap();
        left.fails(1, &[&format!("error: rank {dead} "), "died"]);
    }
}

/// Two network namespaces and a cable between them, where this user may make them. They end with their holders.
struct Network(Option<[Running; 2]>);

impl Network {
    fn new() -> Self {
        let works = |command: &mut Command| command.output().is_ok_and(|output| output.status.success());
        if !works(Command::new("unshare").args(["--net", "nsenter", "--version"]))
            || !works(Command::new("ip").arg("-V"))
        {
            eprintln!("network namespaces cannot be made here, so both nodes are on loopback");
            return Self(None);
        }
        let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
        let holders = [(); 2].map(|()| {
            let mut unshare = Command::new("unshare");
            unshare.args(["--net", "sleep", "1200"]);
            let mut holder = Running::start(unshare);
            let id = holder.id().to_string();
            holder.until(|| namespace(&id) != namespace("self"));
            holder
        });
        let cable = format!("link add eth0 type veth peer name eth0 netns {}", holders[1].id());
        let network = Self(Some(holders));
        let ip = |node: usize, arguments: &str| {
            works(network.within(node, Command::new("ip").args(arguments.split(' '))).env("LC_ALL", "C"))
        };
        let is_up = |node| {
            [&format!("addr add {}/24 dev eth0", network.address(node)), "link set eth0 up", "link set lo up"]
                .iter()
                .all(|step| ip(node, step))
        };
        if ip(0, &cable) && is_up(0) && is_up(1) { network } else { Self(None) }
    }

    fn address(&self, node: usize) -> String {
        if self.0.is_some() { format!("10.77.0.{}", node + 1) } else { "127.0.0.1".to_owned() }
    }

    fn within(&self, node: usize, command: &Command) -> Command {
        let mut within = Command::new("env");
        if let Some(holders) = &self.0 {
            within.args(["nsenter", "--net", "--target", &holders[node].id().to_string()]);
        }
        within.arg(command.get_program()).args(command.get_args());
        within.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.get_current_dir().map(|folder| within.current_dir(folder));
        within
    }
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn torchrun_restarts_a_two_node_job_whose_worker_was_killed_and_it_ends_as_the_unbroken_one() {
    let (lab, network, port) = (Lab::new(), Network::new(), free_port());
    let run = "model.dropout=0.2 trainer.max_epochs=3 accelerator.threads=1";
    lab.fit("unbroken", &format!("{run} accelerator.devices=2")).succeeds();

    let mut agents = [0, 1].map(|node| {
        let mut torchrun = lab.program("python3");
        let options = format!(
            "-m torch.distributed.run --no-python --nnodes 2 --nproc-per-node 1 --max-restarts 3 --rdzv-backend c10d --rdzv-id job \
             --rdzv-endpoint {}:{port} --rdzv-conf is_host={} --local-addr {}",
            network.address(0),
            node == 0,
            network.address(node)
        );
        torchrun.env("PYTHONPATH", std::env::var_os("SCONCE_PEERS").unwrap()).args(options.split_whitespace()).arg(built().join("sconce"));
        torchrun.args(expand(&format!("fit digits.toml --resume output=run {run} {}", cue(50, "wait=true"))));
        Running::start(network.within(node, &torchrun))
    });
    agents[0].until(|| lab.path("run/waiting").exists() && lab.path("run/checkpoints/last").exists());
    let agent = agents[1].id();
    let worker = std::fs::read_dir("/proc").unwrap().flatten().find_map(|entry| {
        let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
        (status.starts_with("Name:\tsconce\n") && status.contains(&format!("\nPPid:\t{agent}\n")))
            .then(|| entry.file_name().to_str()?.parse().ok())?
    });
    kill(worker.unwrap(), libc::SIGKILL);
    lab.write("run/go", "");

    let said =
        agents.map(|agent| agent.finish().succeeds()).map(|output| output.stdout + &output.stderr).concat();
    assert_eq!([said.matches("rate spent").count(), said.matches("epoch 1/3").count()], [1, 1], "{said}");
    assert_eq!(lab.weights("run"), lab.weights("unbroken"));
    assert_eq!(lab.read("run/metrics.csv"), lab.read("unbroken/metrics.csv"));
}
