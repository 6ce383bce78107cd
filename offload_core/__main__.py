from offload_core._cli import main

main()
