# The checks of preflight. The input is the cluster's objects; $job has the job's, and $served the
# resources that the API server knows. Each line of output starts with ok, warning, problem or unknown.

def check($holds; $good; $bad): if $holds then "ok: \($good)" else "problem: \($bad)" end;
def some: (.[:3] | join(", ")) + if length > 3 then " and \(length - 3) more" else "" end;
def named($name): map(select(.metadata.name == $name))[0];
def quantity:
  tostring | capture("^(?<number>[0-9.]+)(?<unit>.*)")
  | (.number | tonumber) * ({k: 1e3, M: 1e6, G: 1e9, Ki: 1024, Mi: 1048576, Gi: 1073741824}[.unit] // 1);

add as $cluster
| def reading($kind; checks):
    $cluster[$kind] | if . then checks else "unknown: cannot list \($kind). Run this as a user who may." end;
  [$job[] | .items[]? // .] as $objects
| ($objects | map(.kind)) as $kinds
| first($objects | .. | objects | select(.metadata.labels["busbw/role"]? == "worker")) as $worker
| first($objects[].spec | .mpiReplicaSpecs.Worker.replicas // .trainer.numNodes // empty) as $wanted
| $worker.spec.containers[0].resources.limits as $limits
| ($worker.metadata.annotations // {}) as $annotations
| [$annotations["networking.gke.io/interfaces"] // "[]" | fromjson[1:][].network] as $networks
| any($worker.spec.volumes[]; .name == "gib") as $is_gib
| any($worker.spec.initContainers[]?; .name == "tcpxo-daemon") as $is_tcpxo
|

def apis:
  {
    MPIJob: [["mpijobs.kubeflow.org", "Install the MPI Operator."]],
    TrainJob: [["trainjobs.trainer.kubeflow.org", "Install Kubeflow Trainer."], ["jobsets.jobset.x-k8s.io", "Install JobSet."]],
    TrainingRuntime: [["trainingruntimes.trainer.kubeflow.org", "Install Kubeflow Trainer."]],
    ComputeDomain: [["computedomains.resource.nvidia.com", "Install NVIDIA's DRA driver."]],
    ResourceClaimTemplate: [["resourceclaimtemplates.resource.k8s.io", "It takes Kubernetes 1.34."]]
  }[$kinds[]][] as [$resource, $remedy]
  | check(any($served | split("\n")[]; . == $resource); "\($resource) is served"; "\($resource) is not served. \($remedy)");

def namespace:
  reading("Namespaces";
    .[0] | .metadata.labels["pod-security.kubernetes.io/enforce"] as $level
    | if . == null then "problem: there is no namespace \(env.NAMESPACE). Create it, or set NAMESPACE."
      else check($level | IN(null, "privileged"); "the namespace \(env.NAMESPACE) admits the pods";
        "the namespace \(env.NAMESPACE) enforces the \($level) pod security level, which forbids IPC_LOCK. Use another.")
      end);

def is_tolerated:
  . as $taint
  | .effect == "PreferNoSchedule" or any($worker.spec.tolerations[];
      .key == $taint.key and (.effect | IN(null, $taint.effect)) and (.operator == "Exists" or .value == $taint.value));

# What keeps a worker off this node. A rerun removes the job's own earlier pods.
def obstacles($pods):
  . as $node
  | (select(any(.status.conditions[]?; .type == "Ready" and .status == "True") | not) | "not Ready"),
    (select(.spec.unschedulable) | "cordoned"),
    (.spec.taints[]? | select((.key | startswith("node.kubernetes.io/") | not) or ($node.spec.unschedulable | not))
      | select(is_tolerated | not) | "the taint \(.key), which TOLERATE does not name"),
    ($limits | to_entries[] | .key as $resource | (.value | quantity) as $asked
      | ($node.status.allocatable[$resource] // "0") as $all
      | ([$pods[$node.metadata.name][]?.spec.containers[].resources.limits[$resource] // 0 | quantity] | add // 0) as $taken
      | if ($all | quantity) < $asked then "\($all) allocatable \($resource), and a worker asks for \(.value)"
        elif ($all | quantity) - $taken < $asked then "\($resource) in use by other pods"
        else empty end);

def hints:
  . as $node
  | ($limits | to_entries[] | select(.key | IN("nvidia.com/gpu", "vpc.amazonaws.com/efa", "nvidia.com/mlnxnics"))
      | $node.status.allocatable[.key] as $all
      | select(($all | quantity) > (.value | quantity))
      | "\($all) \(.key), of which a worker gets only \(.value)"),
    ($networks[] | select($node.status.allocatable["networking.gke.io.networks/\(.)"] == null)
      | "no sign of the Network \(.), which must exist before the node pool");

def by_reason(reasons):
  [.[] | {node: .metadata.name, reason: reasons}] | group_by(.reason)[] | "\(map(.node) | some): \(.[0].reason)";

def nodes:
  reading("Pods"; empty),
  ([$cluster.Pods[]? | select(.spec.nodeName and (.metadata | .namespace != env.NAMESPACE or .labels["busbw/job"] != env.JOB_NAME))]
    | group_by(.spec.nodeName) | INDEX(.[0].spec.nodeName)) as $pods
  | reading("Nodes";
    ($worker.spec.nodeSelector | to_entries) as $selector
    | map(select(.metadata.labels as $labels | all($selector[]; $labels[.key] == .value)))
    | map(select([obstacles($pods)] == [])) as $fit
    | if . == [] then "problem: no node has the labels \($selector | map("\(.key)=\(.value)") | join(","))"
      elif ($fit | length) < $wanted then
        "problem: \($fit | length) of \(length) matching nodes can take a worker, and the job needs \($wanted)",
        "problem: \(by_reason(obstacles($pods)))"
      else
        "ok: \($fit | length) nodes can take a worker, and the job needs \($wanted)",
        "warning: \($fit | by_reason(hints))",
        ($worker.spec.affinity.podAffinity.requiredDuringSchedulingIgnoredDuringExecution[]?.topologyKey as $key
          | [$fit[].metadata.labels[$key] // empty] | group_by(.) | map(length)
          | check((max // 0) >= $wanted; "\(max) of them share a value of \($key)";
              "at most \(max // 0) of them share a value of \($key). Lower NUM_NODES, or set TOPOLOGY_KEY=none."),
            (select(max >= $wanted and min < $wanted)
              | "warning: the first worker may land in a smaller \($key), and strand the rest. Choose one with NODE_SELECTOR."))
      end);

def device_classes:
  [($objects[].spec.spec.devices.requests[]?.exactly.deviceClassName),
   (select(any($kinds[]; . == "ComputeDomain")) | "compute-domain-default-channel.nvidia.com")][] as $name
  | reading("DeviceClasses";
      check(named($name); "the DeviceClass \($name) exists"; "there is no DeviceClass \($name). Install its DRA driver."));

def gke_networks:
  (if $is_gib then "RDMA" else "NetDevice" end) as $mode
  | select($networks != [])
  | reading("Networks"; . as $all | reading("GKENetworkParamSets";
      $networks[] as $name
      | ($all | named($name)) as $network
      | named($network.spec.parametersRef.name).spec.deviceMode as $found
      | if $network == null then "problem: there is no GKE Network \($name). Create it, or set GKE_NETWORKS."
        else check($found == $mode; "the Network \($name) has deviceMode \($mode)";
          "the Network \($name) has deviceMode \($found // "unset"), and needs \($mode)")
        end));

def attachments:
  $annotations["k8s.v1.cni.cncf.io/networks"] // "" | split(",") | unique[]
  | (if contains("/") then . else "\(env.NAMESPACE)/\(.)" end) as $name
  | reading("NetworkAttachmentDefinitions";
      check(any(.[].metadata; "\(.namespace)/\(.name)" == $name); "the attachment \($name) exists";
        "there is no NetworkAttachmentDefinition \($name)"));

def daemons($name): map(select((.metadata.name | contains($name)) and .status.desiredNumberScheduled > 0));

def installers:
  ((select($is_gib) | ["nccl-rdma-installer", "the gIB plugin"]),
   (select($is_tcpxo) | ["nccl-tcpxo-installer", "the TCPXO plugin"], ["device-injector", "the NRI injector's devices"]))
  as [$name, $gift]
  | reading("DaemonSets";
      daemons($name)
      | if . == [] then "problem: no DaemonSet \($name) has a node, so pods would lack \($gift)"
        else check(all(.[].status; .numberReady >= .desiredNumberScheduled); "the DaemonSet \($name) is ready";
          "the DaemonSet \($name) is not ready at every node, so pods may lack \($gift)")
        end);

def gdrcopy:
  select(env.PLATFORM == "eks-efa-gda")
  | reading("DaemonSets";
      daemons("nvidia-device-plugin") | map(select(.metadata.name | contains("mps") | not))
      | check(. != [] and all(.[]; any(.spec.template.spec.containers[].env[]?;
            .name == "GDRCOPY_ENABLED" and (.value | IN("true", "True", "TRUE", "1"))));
          "the device plugin has GDRCOPY_ENABLED";
          "NVIDIA's device plugin lacks GDRCOPY_ENABLED=true, so under CDI pods get no /dev/gdrdrv for EFA-GDA"));

apis, namespace, nodes, device_classes, gke_networks, attachments, installers, gdrcopy
