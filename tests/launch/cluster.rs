//! One real API server for all the tests, and the programs that talk to it.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use serde_json::{Value, json};

use crate::harness::Run;
use crate::{ROOT, here, rigs, scripted};

/// The folder with kubectl, Helm and sshd.
pub fn tools() -> Option<&'static str> {
    const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/conda");
    static CODE: LazyLock<Option<i32>> = LazyLock::new(|| {
        let mut install = Command::new(format!("{ROOT}/tests/rigs/tools"));
        install.arg(FOLDER).status().unwrap().code()
    });
    if *CODE == Some(3) {
        crate::skip::skip("installing Kubernetes and sshd needs micromamba");
        return None;
    }
    assert_eq!(*CODE, Some(0));
    Some(concat!(env!("CARGO_TARGET_TMPDIR"), "/conda/bin"))
}

/// With the tools, and no cluster.
pub fn offline(script: &str) -> Option<Run> {
    Some(here(script).env("MORE_PATH", tools()?))
}

pub struct Cluster {
    /// It ends when its input closes, as this process ends.
    _rig: Child,
    network: String,
    folder: String,
}

/// Gives one test exclusive use of the cluster, with no nodes or device classes in it.
pub fn cluster() -> Option<MutexGuard<'static, Cluster>> {
    static CLUSTER: LazyLock<Mutex<Cluster>> = LazyLock::new(|| Mutex::new(Cluster::start()));
    tools()?;
    rigs::in_rig("kube.sh", "")?;
    if !Path::new(ROOT).join("../shared/crds").is_dir() {
        crate::skip::skip("there are no CRDs in ../shared/crds");
        return None;
    }
    let cluster = CLUSTER.lock().unwrap_or_else(PoisonError::into_inner);
    cluster
        .run("kubectl delete nodes,deviceclasses --all --wait=false")
        .exits(0);
    Some(cluster)
}

impl Cluster {
    fn start() -> Self {
        let path = format!("{}:{}", tools().unwrap(), std::env::var("PATH").unwrap());
        let mut rig = Command::new(format!("{ROOT}/tests/rigs/kube.sh"))
            .args(["bash", "-c", "echo $RIG_DIR; read || true"])
            .env("PATH", path)
            .env("RIG_CRDS", format!("{ROOT}/../shared/crds"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(rig.stdout.take().unwrap()).lines();
        let folder = lines.next().expect("the rig did not start").unwrap();
        let inside = here(&format!("pgrep -P {}", rig.id())).exits(0).stdout;
        Self {
            _rig: rig,
            network: format!("/proc/{}/ns/net", inside.trim()),
            folder,
        }
    }

    pub fn run(&self, script: &str) -> Run {
        let line = format!("exec nsenter --net={} bash script", self.network);
        scripted(Run::shell(&line), script)
            .env("MORE_PATH", tools().unwrap())
            .env("KUBECONFIG", format!("{}/kubeconfig", self.folder))
            .env("KUBECACHEDIR", format!("{}/cache", self.folder))
    }

    /// What the API server makes of the manifests that `script` prints, with unknown fields refused.
    pub fn validate(&self, script: &str) -> Vec<Value> {
        let create = "kubectl create --dry-run=server --validate=strict -o json -f -";
        objects(self.run(&format!("{{ {script}\n}} | {create}")))
    }

    pub fn create(&self, objects: &[Value]) {
        let run = self.run("kubectl create -f objects");
        run.file("objects", as_list(objects)).exits(0);
    }

    /// A CRD checks only the types in a pod's template, not its names, mounts and claims.
    pub fn validate_pods(&self, templates: &[&Value]) {
        let pods = templates.iter().enumerate().map(|(index, template)| {
            let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"], "spec": template["spec"]});
            pod["metadata"]["name"] = format!("pod{index}").into();
            pod
        });
        let run = self.run("kubectl create --dry-run=server --validate=strict -f pods");
        let outcome = run.file("pods", as_list(&Vec::from_iter(pods))).exits(0);
        assert_eq!(outcome.stdout.lines().count(), templates.len());
    }
}

fn as_list(objects: &[Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()
}

/// The JSON documents that it prints.
pub fn objects(run: Run) -> Vec<Value> {
    let text = run.exits(0).stdout;
    let documents = serde_json::Deserializer::from_str(&text).into_iter();
    documents.map(Result::unwrap).collect()
}

pub const AS_JSON: &str = "kubectl annotate --local -f - -o json seen=1";

pub fn of_kind<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    let found = objects.iter().find(|object| object["kind"] == kind);
    found.unwrap_or(&Value::Null)
}

pub fn node(name: &str, labels: &Value, allocatable: &Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels},
           "status": {"capacity": allocatable, "conditions": [{"type": "Ready", "status": "True"}]}})
}

pub fn device_class(name: &str) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": name}, "spec": {}})
}
