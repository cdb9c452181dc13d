import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import maxmoe
from maxmoe.commands import cli
from maxmoe.commands.loading.loader import config_from_arguments
from maxmoe.launch.job import job_config
from tests.support import FEWEST_WEIGHTS, FIXTURES, arguments, start_command
from tests.training.runs import KEYS, write_data

POD = {"cluster": "c", "project": "p", "zone": "us-central1-a", "docker_image": "example.com/maxmoe:1"}
POD |= {"base_output_directory": "gs://bucket/runs", "run_name": "My Run", "dry_run": True}
RECIPE = "recipes/deepseek3-671b-bf16-tpu7x-512.yml"
DOCKERFILE = Path(__file__).parents[2] / "docker/Dockerfile"
AWKWARD = "a b'c\"d $HOME $(id) $$ `id` {0} %s \\n\n\t#é€😀"


def submit(file="smoke.yml", **keys):
    return cli.run(["submit", file, *arguments(POD | keys)])


def received(command):
    """The config that a container's command hands to the trainer."""
    Path("python").write_text('#!/bin/sh\nshift 2\nprintf "%s\\0" "$@"\n')
    Path("python").chmod(0o755)
    environment = {"PATH": f"{os.getcwd()}:{os.defpath}", "TMPDIR": os.getcwd()}
    output = subprocess.run(["bash", "-c", command], check=True, env=environment, capture_output=True).stdout
    path, *words = os.fsdecode(output).split("\0")[:-1]
    return config_from_arguments(path, words)


@given(prompt=st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20) | st.just(AWKWARD))
def test_any_text_is_safe_to_send_and_any_name_is_valid(prompt):
    config = maxmoe.load_config().replace(prompt=prompt, run_name=prompt)
    lines = job_config(config).files["config.yml"]
    assert yaml.safe_load("\n".join(lines)).get("prompt") == config.prompt
    assert not set("".join(lines)) & set("$'`{}%\n")
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", job_config(config).name)


@pytest.mark.parametrize(
    "keys", [{"model_name": "deepseek3-671b-2dfsdp"}, {"hf_model_path": FIXTURES / "families/gpt_oss"}]
)
def test_the_users_file_travels_with_the_job(keys):
    Path("mine.yml").write_text(
        f"base_config: smoke.yml\nprompt: {json.dumps(AWKWARD, ensure_ascii=False)}\nadamw_mask: ['a{{1,2}}']\n"
    )
    config = maxmoe.load_config("mine.yml", **keys, logical_axis_rules=[["norm", ["fsdp"]]])
    Path("mine.yml").unlink()
    assert config.prompt == AWKWARD
    assert received(job_config(config).container_command()) == config


@pytest.mark.parametrize("parent", ["smoke.yml", "saved.yml"])
def test_the_job_knows_who_set_each_key(parent):
    Path("saved.yml").write_text(maxmoe.load_config("smoke.yml", run_name="old", metrics_file="old.jsonl").to_yaml())
    Path("mine.yml").write_text(
        f"base_config: {parent}\nadam_b1: {maxmoe.load_config().adam_b1}\nload_parameters_path: gs://b/start\n"
        "use_sft: true\neval_interval: -1\ndataset_type: grain\ngrain_train_files: gs://b/chats\n"
        "chat_template_kwargs: {enable_thinking: false, depth: [1, 2.5e-7], style: 'true', mark: \"$é😀\"}\n"
    )
    config = config_from_arguments("mine.yml", [f"run_name={AWKWARD}", "checkpoint_step=3"])
    job = received(job_config(config).container_command())
    assert job == config and job.chat_template_kwargs["style"] == "true"
    not_sent = {*dict(config.launch), "compile_topology", "compile_topology_num_slices", "report_file", "metrics_file"}
    assert not [key for key in config.to_dict().keys() - not_sent if job.origin(key) is not config.origin(key)]


@pytest.mark.parametrize(("device_type", "hardware"), [("v6e-16", "tpu"), ("h100-80gb-8", "gpu")])
def test_the_job_names_the_hardware_that_it_asked_for(device_type, hardware):
    assert submit(launcher="jobset", device_type=device_type) == 0
    (jobs,) = yaml.safe_load(next(Path().glob("*.jobset.yaml")).read_text())["spec"]["replicatedJobs"]
    (container,) = jobs["template"]["spec"]["template"]["spec"]["containers"]
    assert received(container["command"][2]).hardware == hardware


def test_a_local_part_of_a_mixture_is_named_and_an_old_job_is_deleted_in_the_right_cluster(capsys):
    data = {"dataset_type": "grain", "grain_train_files": "gs://b/a,0.5;local.txt,0.5", "grain_eval_files": "gs://b/e"}
    assert submit(launcher="jobset", device_type="v6e-16", **data) == 0
    output = capsys.readouterr().out
    assert "the image must hold grain_train_files." in output
    assert "kubectl --context=gke_p_us-central1-a_c delete jobset" in output


def test_xpk_gets_the_recipe_and_no_secret(capsys):
    assert submit(RECIPE, hf_access_token="hf_secret", max_restarts=3, termination_grace_seconds=45) == 0
    output = capsys.readouterr().out
    assert "hf_secret" not in output
    assert "671B parameters, on 512" in output and "a device, fits" in output
    options = dict(word.split("=", 1) for word in shlex.split(output.splitlines()[-1])[3:])
    assert (options["--device-type"], options["--restart-on-exit-codes"]) == ("tpu7x-512", "1")
    assert (options["--max-restarts"], options["--termination-grace-period-seconds"]) == ("3", "45")
    assert received(options["--command"]).libtpu_flags == maxmoe.load_config(RECIPE).libtpu_flags


@pytest.mark.parametrize(("device_type", "shape"), [("v6e-16", (3, 4)), ("h100-80gb-8", (1, 3))])
def test_the_jobset_follows_the_published_schemas(device_type, shape):
    import kubernetes_validate
    from kubeflow_trainer_api.models.jobset_v1alpha2_job_set_spec import JobsetV1alpha2JobSetSpec

    keys = {
        "device_type": device_type,
        "num_slices": 3,
        "volume_claim": "disk:/mnt/d",
        "base_output_directory": "/mnt/d/runs",
    }
    assert submit(launcher="jobset", prompt=AWKWARD, service_account="trainer", **keys) == 0
    spec = yaml.safe_load(next(Path().glob("*.jobset.yaml")).read_text())["spec"]
    # The models are generated from JobSet's OpenAPI schema, and drop any field that it lacks.
    assert JobsetV1alpha2JobSetSpec.from_dict(spec).to_dict() == spec
    (jobs,) = spec["replicatedJobs"]
    kubernetes_validate.validate({"apiVersion": "batch/v1", "kind": "Job", **jobs["template"]}, "1.33", strict=True)
    assert (jobs["replicas"], jobs["template"]["spec"]["completions"]) == shape
    pod = jobs["template"]["spec"]["template"]
    assert received(pod["spec"]["containers"][0]["command"][2]).prompt == AWKWARD
    assert pod["metadata"]["annotations"]["gke-gcsfuse/volumes"] == "true"
    wanted = {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet", "serviceAccountName": "trainer"}
    assert wanted.items() <= pod["spec"].items()
    assert f"USER {pod['spec']['securityContext']['fsGroup']}\n" in DOCKERFILE.read_text()


@pytest.mark.slow
def test_a_gpu_recipe_becomes_a_job_of_its_nodes_with_the_compilers_flags(monkeypatch):
    recipe = "recipes/deepseek3-671b-bf16-h100-256.yml"
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=here --xla_gpu_autotune_level=0")
    assert submit(recipe) == 0
    (jobs,) = yaml.safe_load(next(Path().glob("*.jobset.yaml")).read_text())["spec"]["replicatedJobs"]
    job = jobs["template"]["spec"]
    pod = job["template"]["spec"]
    assert (job["completions"], pod["containers"][0]["resources"]) == (32, {"limits": {"nvidia.com/gpu": 8}})
    assert pod["nodeSelector"] == {"cloud.google.com/gke-accelerator": "nvidia-h100-80gb"}
    flags = (*maxmoe.load_config(recipe).xla_flags, "--xla_gpu_autotune_level=0")
    assert received(pod["containers"][0]["command"][2]).xla_flags == flags


def test_a_gpu_job_gets_the_share_of_memory_that_its_verdict_counted_on(monkeypatch, capsys):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    assert submit(launcher="jobset", device_type="h100-80gb-8") == 0
    assert "of 39.5 GiB a device, fits" in capsys.readouterr().out
    (jobs,) = yaml.safe_load(next(Path().glob("*.jobset.yaml")).read_text())["spec"]["replicatedJobs"]
    (container,) = jobs["template"]["spec"]["template"]["spec"]["containers"]
    assert {"name": "XLA_PYTHON_CLIENT_MEM_FRACTION", "value": "0.5"} in container["env"]


@pytest.mark.parametrize("code", [1, 2, 129, 130, 134, 137, 143])
def test_a_jobset_restarts_after_every_exit_but_that_of_bad_input(code):
    assert submit(launcher="jobset", device_type="v6e-16") == 0
    spec = yaml.safe_load(next(Path().glob("*.jobset.yaml")).read_text())["spec"]
    job = spec["replicatedJobs"][0]["template"]["spec"]
    # A Job fails for the reason PodFailurePolicy if a rule matches, and otherwise once it is past its backoffLimit.
    (rule,) = job["podFailurePolicy"]["rules"]
    assert (rule["action"], rule["onExitCodes"]["operator"], job["backoffLimit"]) == ("FailJob", "In", 0)
    assert rule["onExitCodes"]["containerName"] == job["template"]["spec"]["containers"][0]["name"]
    reason = "PodFailurePolicy" if code in rule["onExitCodes"]["values"] else "BackoffLimitExceeded"
    actions = [x["action"] for x in spec["failurePolicy"]["rules"] if reason in x["onJobFailureReasons"]]
    assert (actions or ["RestartJobSet"]) == ["FailJobSet" if code == 2 else "RestartJobSet"]
    assert spec["failurePolicy"]["maxRestarts"] > 0


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"dataset_type": "builtin", "grain_train_files": ""}, "The job trains on the demo corpus"),
        (
            {"dataset_type": "synthetic", "grain_train_files": "", "launcher": "jobset"},
            "The job trains on random tokens",
        ),
        ({"enable_checkpointing": False}, "With enable_checkpointing=false"),
        ({"volume_claim": "b:/b", "base_output_directory": "/b/runs"}, "uid=1000,gid=1000"),
        ({"num_processes": 3, "launcher": "xpk"}, "no effect with launcher=xpk: num_processes"),
    ],
)
def test_a_job_that_is_likely_not_meant_gets_a_warning(keys, warning, capsys):
    sound = {"device_type": "v6e-16", "dataset_type": "grain", "grain_train_files": "gs://b/a", "eval_interval": -1}
    for asked, is_warned in ((sound, False), (sound | keys, True)):
        assert submit("base.yml", **asked) == 0
        warnings = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning: ")]
        assert any(warning in line for line in warnings) if is_warned else warnings == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"base_output_directory": "runs"}, "would vanish with the pod"),
        ({"base_output_directory": "/mnt/d/../e", "volume_claim": "disk:/mnt/d"}, "would vanish with the pod"),
        ({"device_type": "h100-80gb-8"}, "Use launcher=jobset"),
        ({"skip_jax_distributed_system": True}, "would keep the hosts from training and saving together"),
        ({"hardware": "cpu"}, "hardware=cpu would leave the accelerators unused"),
        ({"hardware": "gpu"}, "hardware=gpu is not what device_type=v6e-16 has"),
        ({"dataset_path": "gs://bucket/c4"}, "the demo corpus would take its place"),
        ({"dataset_path": "gs://bucket/c4", "submit_command": "evaluate"}, "the demo corpus would take its place"),
        ({"lora_rank": 3}, "lora_rank=3 has no effect"),
        ({"metrics_file": "metrics.jsonl"}, "metrics_file would vanish with the pod"),
        ({"service_account": "mine"}, "For service_account, use launcher=jobset"),
        ({"num_processes": 3}, "no effect with launcher=xpk: num_processes. Set launcher"),
        ({"docker_image": ""}, "needs docker_image"),
        ({"cluster": "a; b"}, "cluster=a; b is not a valid name"),
        ({"device_type": "v6e-12"}, "There is no v6e-12"),
        ({"ici_expert_parallelism": 3}, "must multiply to the number of devices in a slice, 16"),
        ({"model_name": "deepseek3-671b"}, "would run out of memory"),
        ({"dry_run": False}, "xpk is not installed. Run pipx install xpk"),
        ({"dry_run": False, "launcher": "jobset"}, "kubectl is not installed"),
    ],
)
def test_a_mistake_is_caught_before_the_queue(keys, message, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert submit(**{"device_type": "v6e-16"} | keys) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_local_launcher_passes_signals_on(tmp_path):
    write_data(tmp_path)
    keys = KEYS | FEWEST_WEIGHTS | {"per_device_batch_size": 2, "eval_interval": -1, "enable_tensorboard": False}
    keys |= {"launcher": "local", "num_processes": 2}
    process = start_command(
        "submit", "base.yml", *arguments(keys | {"steps": 10**6, "num_epoch": 10**6, "checkpoint_period": 10**6})
    )
    assert any(line.startswith("completed step: 1") for line in process.stdout), process.stderr.read()
    process.send_signal(signal.SIGTERM)
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, "Saved" in output) == (143, True), errors


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("xpk"), reason="needs xpk on the PATH, from an environment of its own")
def test_the_container_that_the_real_xpk_writes_saves_on_sigterm(capsys):
    keys = {"volume_claim": "", "device_type": "v6e-1", "steps": 10**6, "checkpoint_period": 10**6, "eval_interval": -1}
    assert submit(**keys, prompt=AWKWARD, base_num_decoder_layers=1) == 0
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    offline = ["--dry-run", "--skip-validation", "--no-dependency-auto-download", "--output-manifest-file=job.yaml"]
    subprocess.run(["unshare", "--map-root-user", "--net", *command, *offline], check=True)
    job = yaml.safe_load(Path("job.yaml").read_text())["spec"]["replicatedJobs"][0]["template"]["spec"]
    restarts = job["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"]
    assert (1 in restarts, 143 in restarts, 2 in restarts) == (True, True, False)

    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        "M_BASE_OUTPUT_DIRECTORY": "runs",
        "M_HARDWARE": "cpu",
    }
    container = job["template"]["spec"]["containers"][0]["command"]
    process = subprocess.Popen(
        container, env=environment | {"JAX_NUM_CPU_DEVICES": "1"}, stdout=subprocess.PIPE, text=True
    )
    assert any(line.startswith("completed step: 1") for line in process.stdout)
    process.send_signal(signal.SIGTERM)
    assert "Saved" in process.communicate(timeout=60)[0]
    assert process.returncode == 143
    assert maxmoe.load_config("runs/My Run/config.yml").prompt == AWKWARD
    assert subprocess.run(container, env=environment | {"M_STEPS": "many"}).returncode == 2


def test_another_command_travels_with_its_report_file_under_a_name_of_its_own(capsys):
    keys = {"launcher": "jobset", "device_type": "v6e-8", "run_name": "mine", "submit_command": "evaluate"}
    assert submit(**keys, report_file="report.json") == 2
    assert "report_file would vanish with the pod" in capsys.readouterr().err
    assert submit(**keys, report_file="gs://bucket/report.json", enable_wandb=True) == 0
    job = yaml.safe_load(Path("mine-evaluate.jobset.yaml").read_text())["spec"]["replicatedJobs"][0]
    (container,) = job["template"]["spec"]["template"]["spec"]["containers"]
    assert "exec python -m maxmoe.evaluate " in container["command"][-1]
    assert received(container["command"][-1]).report_file == "gs://bucket/report.json"
    assert "WANDB_API_KEY" in [variable["name"] for variable in container["env"]]
