// Lists upstream's specs, or runs the one named by --spec, with no cloud provider.
// Each verdict is a line of its own: "lab-verdict", the verdict and the name, between tabs.
package network

import (
	"context"
	"flag"
	"fmt"
	"math/rand"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/onsi/ginkgo"
	"github.com/onsi/ginkgo/config"
	"github.com/onsi/ginkgo/reporters"
	"github.com/onsi/ginkgo/types"
	"github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/kubernetes/test/e2e/framework"
)

var wanted = flag.String("spec", "", "The whole name of the spec to run. Without it, all are listed.")

func TestMain(m *testing.M) {
	framework.RegisterCommonFlags(flag.CommandLine)
	framework.RegisterClusterFlags(flag.CommandLine)
	flag.Parse()
	framework.AfterReadingAllFlags(&framework.TestContext)
	framework.TestContext.CreateTestingNS = namespaceWithAccount
	// Or every process would pick the same names for its namespaces.
	rand.Seed(time.Now().UnixNano())
	os.Exit(m.Run())
}

func TestSpecs(t *testing.T) {
	config.GinkgoConfig.DryRun = *wanted == ""
	config.GinkgoConfig.FocusString = regexp.QuoteMeta(*wanted) + "$"
	config.DefaultReporterConfig.NoColor = true
	gomega.RegisterFailHandler(framework.Fail)
	ginkgo.RunSpecsWithDefaultAndCustomReporters(t, "Services", []ginkgo.Reporter{verdicts{reporters.NewFakeReporter()}})
}

// The framework would wait for the account's Secret, which Kubernetes no longer makes.
func namespaceWithAccount(name string, client kubernetes.Interface, labels map[string]string) (*v1.Namespace, error) {
	namespace, err := framework.CreateTestingNS(name, client, labels)
	if err == nil {
		account := &v1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}}
		_, err = client.CoreV1().ServiceAccounts(namespace.Name).Create(context.TODO(), account, metav1.CreateOptions{})
	}
	return namespace, err
}

// Called by service.go, as edits.rs leaves it.
func oneAddressEach(nodes *v1.NodeList) (ips []string) {
	for _, node := range nodes.Items {
		ips = append(ips, node.Status.Addresses[0].Address)
	}
	return ips
}

type verdicts struct{ ginkgo.Reporter }

func (verdicts) SpecDidComplete(spec *types.SpecSummary) {
	name := strings.Join(spec.ComponentTexts[1:], " ")
	verdict := "failed"
	switch {
	case *wanted == "":
		verdict = "listed"
	case *wanted != name:
		return
	case spec.Passed():
		verdict = "passed"
	case spec.Skipped():
		verdict = "skipped"
	}
	fmt.Printf("\nlab-verdict\t%s\t%s\n", verdict, name)
}
