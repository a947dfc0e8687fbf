// Command kvindex-epp is llm-d's endpoint picker, with the kvindex scorer among its plugins.
package main

import (
	"fmt"
	"os"

	"github.com/llm-d/llm-d-router/cmd/epp/runner"
	ctrl "sigs.k8s.io/controller-runtime"

	"kvindex/plugins/llm-d/scorer"
)

func main() {
	scorer.Register()
	if err := runner.NewRunner().Run(ctrl.SetupSignalHandler()); err != nil {
		fmt.Fprintln(os.Stderr, "kvindex-epp:", err)
		os.Exit(1)
	}
}
