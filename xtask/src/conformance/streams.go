// Serves a node's `kubectl exec` and `kubectl logs`. It is in Go because exec speaks SPDY.
//
// Usage: kubelet-streams FOLDER CERTIFICATE KEY
//
// The lab keeps NAMESPACE_POD.pid and NAMESPACE_POD.log in the folder, for each pod's one container.
package main

import (
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"
	protocol "k8s.io/apimachinery/pkg/util/remotecommand"
	client "k8s.io/client-go/tools/remotecommand"
	"k8s.io/kubernetes/pkg/kubelet/cri/streaming/remotecommand"
	"k8s.io/utils/exec"
)

func main() {
	http.HandleFunc("/containerLogs/", func(w http.ResponseWriter, r *http.Request) {
		http.ServeFile(w, r, fileOf(r, ".log"))
	})
	http.HandleFunc("/exec/", serveExec)
	log.Fatal(http.ListenAndServeTLS(":10250", os.Args[2], os.Args[3], nil))
}

// Paths are /VERB/NAMESPACE/POD/CONTAINER.
func fileOf(r *http.Request, extension string) string {
	pod := strings.Split(filepath.Dir(r.URL.Path), "/")[2:]
	return filepath.Join(os.Args[1], strings.Join(pod, "_")+extension)
}

func serveExec(w http.ResponseWriter, r *http.Request) {
	pid, err := os.ReadFile(fileOf(r, ".pid"))
	if err != nil {
		http.Error(w, "the container is not running", http.StatusNotFound)
		return
	}
	options, err := remotecommand.NewOptions(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	remotecommand.ServeExec(w, r, container(pid), "", "", "", r.URL.Query()["command"], options,
		time.Hour, protocol.DefaultStreamCreationTimeout, protocol.SupportedStreamingProtocols)
}

// The id of a container's first process.
type container string

func (pid container) ExecInContainer(_ string, _ types.UID, _ string, words []string,
	stdin io.Reader, stdout, stderr io.WriteCloser, _ bool, _ <-chan client.TerminalSize, _ time.Duration) error {
	enter := []string{"--target", string(pid), "--net", "--uts", "--mount", "--pid", "--root", "--wd", "--"}
	command := exec.New().Command("nsenter", append(enter, words...)...)
	command.SetStdin(stdin)
	command.SetStdout(stdout)
	command.SetStderr(stderr)
	return command.Run()
}
